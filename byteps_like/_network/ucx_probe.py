"""Prints what a UCX library offers. It is a program of its own, so that UCX may crash in it."""

import ctypes
import sys

_FIELD_FEATURES, _FEATURE_AM = 1 << 0, 1 << 6


def _main(path: str) -> None:
    ucx, libc = ctypes.CDLL(path), ctypes.CDLL(None)
    ucx.ucp_get_version_string.restype = ctypes.c_char_p
    print("version", ucx.ucp_get_version_string().decode(), flush=True)
    parameters = (ctypes.c_uint64 * 32)(_FIELD_FEATURES, _FEATURE_AM)  # a ucp_params_t
    context = ctypes.c_void_p()
    if ucx.ucp_init_version(1, 13, parameters, None, ctypes.byref(context)) & 0xFF:
        sys.exit("it finds no transport that it may use")
    ucx.ucp_context_print_info(context, ctypes.c_void_p.in_dll(libc, "stdout"))
    libc.fflush(None)
    ucx.ucp_cleanup(context)


if __name__ == "__main__":
    try:
        _main(sys.argv[1])
    except (OSError, AttributeError) as error:
        sys.exit(str(error))
