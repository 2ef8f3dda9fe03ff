"""What a launcher takes for the state of its job."""

from groupcomm.launch.registration import Registration


def test_a_deposed_drivers_status_counts_as_no_answer_and_a_new_groups_does_not():
    registration = Registration("127.0.0.1:1,127.0.0.1:2", "program", ["w0"], 1, 0, "script", "")
    answers = iter([("job", 5), ("job", 2), ("job", 2), ("job", 6), ("next job", 1)])

    def answer(*_):
        return {"groups": {"default": dict(zip(("id", "version"), next(answers), strict=True))}}

    registration._command = answer
    found = [registration.status(tries) for tries in (1, 1, 2, 1)]
    assert [each and each["default"]["version"] for each in found] == [5, None, 6, 1]
