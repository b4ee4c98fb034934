from fused_ce._bench.measure import peak_bytes

__all__ = ["peak_bytes"]
