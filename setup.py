"""The C extension. It is optional: without it, data goes over sockets."""

import os
import sysconfig
from glob import glob

import numpy
from setuptools import Extension, setup

# Inlining across files takes a twentieth off a small call. Other compilers need a plugin for it.
COMPILER = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
LINK_TIME = ["-flto"] if "gcc" in os.path.basename(COMPILER) else []
# Fused multiply-adds would give different bits on different processors.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-fno-plt"]

setup(
    ext_modules=[
        Extension(
            "groupcomm._native",
            sources=sorted(glob("csrc/*.c")),
            depends=sorted(glob("csrc/*.h")),
            include_dirs=[numpy.get_include()],
            extra_compile_args=FLAGS + LINK_TIME,
            extra_link_args=FLAGS + LINK_TIME,
            optional=True,
        )
    ],
)
