from benchmarks import cells, guard, training

cells.main()
guard.main()
training.main()
