"""The structs of native/runtime.h and native/shim.h, for ctypes."""

from ctypes import POINTER, Structure, c_char, c_int, c_size_t, c_uint, c_uint64, c_void_p

WIDTHS = (1, 2, 4, 8, 16)
Dim3 = c_uint * 3


class Span(Structure):
    _fields_ = (
        ("base", c_size_t),
        ("bytes", c_size_t),
        ("reads", c_uint64 * len(WIDTHS)),
        ("writes", c_uint64 * len(WIDTHS)),
    )


class Report(Structure):
    _fields_ = (
        ("site", c_void_p),
        ("kind", c_char * 64),
        ("detail", c_char * 512),
        ("printed", c_char * 4096),
    )


class Request(Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("arguments", POINTER(c_void_p)),
        ("grid", Dim3),
        ("block", Dim3),
        ("buffers", POINTER(Span)),
        ("buffer_count", c_size_t),
        ("shared_arrays", POINTER(Span)),
        ("shared_array_count", c_size_t),
        ("dynamic_shared_bytes", c_size_t),
        ("step_limit", c_uint64),
    )


class Parameter(Structure):
    _fields_ = (("bytes", c_int), ("kind", c_char))
