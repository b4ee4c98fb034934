from fused_ce._bench.report import load, table

__all__ = ["load", "table"]
