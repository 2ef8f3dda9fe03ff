"""Ten minutes of libFuzzer on one decoder, under a memory cap. More arguments go to libFuzzer."""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["groupcomm"]):
    from tests.fuzz import targets

program, name, *more = sys.argv
target = getattr(targets, name)
corpus = Path(tempfile.mkdtemp(prefix=f"groupcomm-fuzz-{name}-"))
for index, seed in enumerate(targets.SEEDS[target]):
    (corpus / f"seed-{index}").write_bytes(seed)
warnings.simplefilter("ignore")
limits = ["-max_total_time=600", "-rss_limit_mb=1024", "-timeout=20", "-max_len=4096"]
atheris.Setup([program, *limits, f"-artifact_prefix={corpus}-", *more, str(corpus)], target)
atheris.Fuzz()
