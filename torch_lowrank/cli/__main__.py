from torch_lowrank.cli import main

if __name__ == "__main__":
    main()
