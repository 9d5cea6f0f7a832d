"""Print the MPI library that the ranks loaded, if they all loaded the same one."""

from mpi4py import MPI

if __name__ == "__main__":
    vendors = MPI.COMM_WORLD.gather(MPI.get_vendor())
    if vendors:
        ((name, version),) = set(vendors)
        print(f"{len(vendors)} ranks on {name} {'.'.join(map(str, version))}")
