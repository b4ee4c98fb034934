from fused_ce._bench.command import main

if __name__ == "__main__":
    main()
