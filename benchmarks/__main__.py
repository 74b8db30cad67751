from benchmarks import cells, guard

cells.main()
guard.main()
