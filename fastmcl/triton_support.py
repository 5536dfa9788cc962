from fastmcl.device import check_triton, has_triton, is_triton_gpu, missing_toolchain  # noqa: F401  # ALIAS

check_runnable, is_triton_card = check_triton, is_triton_gpu  # ALIAS
