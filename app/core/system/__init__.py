"""What the engine needs of the operating system: memory, cores, files and signals."""
