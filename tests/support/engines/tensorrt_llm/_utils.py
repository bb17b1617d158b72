import os


def mpi_disabled():
    return False


def global_mpi_size():
    return int(os.environ.get("WORLD_SIZE", 1))
