class Kernel:
    def __init__(self, name, takes_size):
        self.name, self.takes_size = name, takes_size

    def __getitem__(self, lnc):
        return self  # An LNC given here is lost, as on many real versions.

    def __call__(self, *args):
        raise RuntimeError("a kernel must be called through wrap_nki")


all_reduce_hbm_kernel = Kernel("all_reduce", False)
all_gather_hbm_kernel = Kernel("all_gather", True)
reduce_scatter_hbm_kernel = Kernel("reduce_scatter", True)
all_to_all_hbm_kernel = Kernel("all_to_all", False)
