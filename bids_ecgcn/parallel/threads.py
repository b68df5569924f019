"""The variables that numerical libraries read as they load. Importing this loads none of them."""

from types import MappingProxyType

_LIBRARIES = ("OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "VECLIB_MAXIMUM")
ONE_THREAD = MappingProxyType({f"{library}_THREADS": "1" for library in _LIBRARIES})
