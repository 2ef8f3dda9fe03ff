"""The C extension. It is optional: without it, data goes over sockets."""

from glob import glob

import numpy
from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "groupcomm._native",
            sources=sorted(glob("groupcomm/native/*.c")),
            depends=sorted(glob("groupcomm/native/*.h")),
            include_dirs=[numpy.get_include()],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            # Fused multiply-adds would give different bits on different processors.
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-g0",
                "-ffp-contract=off",
                "-fvisibility=hidden",
            ],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
