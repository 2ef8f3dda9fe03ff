from groupcomm.launch.former_ranks import FormerRanks
from tests import ROOT


def test_stored_ranks_are_read_and_a_damaged_file_counts_as_none():
    ranks = FormerRanks("job", "host")
    ranks.write((0, 1))
    assert (ranks.read(), FormerRanks("job", "other host").read()) == ((0, 1), ())
    ranks._file.write_bytes((ROOT / "tests" / "fixtures" / "ranks-1.json").read_bytes())
    assert ranks.read() == (2, 3)
    ranks._file.write_text("[0")
    assert ranks.read() == ()
