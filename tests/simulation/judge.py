"""The promises, checked as each call ends and each verdict is confirmed."""


class Judge:
    def __init__(self):
        self.outcomes = {}  # by group id and call
        self.removed_after = {}  # the last call that a removed task was part of
        self.members_of = {}  # by group id and version
        self.views = {}  # by group id and epoch

    def see_view(self, view, verdict, task_of):
        """A driver holds this view to be confirmed."""
        before = verdict and self.views.get((view.group_id, verdict.epoch - 1))
        if before and not view.members:  # the group has ended, perhaps right after that verdict
            view = before[0].after(verdict)
        if not view.members or self.views.get((view.group_id, view.epoch), [None])[0] is view:
            return
        known = self.views.setdefault((view.group_id, view.epoch), (view, verdict))
        assert known == (view, verdict), f"two sides go on: {known} and {view}, {verdict}"
        members = self.members_of.setdefault((view.group_id, view.version), view.members)
        assert members == view.members, "a version was used for two sets of members"
        self.views[view.group_id, view.epoch] = view, verdict
        left = {gone.task: gone for gone in verdict.left}
        for member in self.members_of.get((view.group_id, view.version - 1), ()):
            # One that left by its own word is held to everything that it returned.
            if member.name in left and not left[member.name].graceful:
                self.removed_after.setdefault(task_of(member), verdict.committed)

    def see_task(self, task):
        view = task.commit_state.newest
        assert self.views[view.group_id, view.epoch][0] == view, "two sides go on"

    def expect_no_majority(self, live, task_of):
        """No driver has led for long, which is right only if some view has lost its majority.

        A task that ended because a driver dismissed it is no excuse, unless the group had ended.
        """
        held = [task.commit_state.newest for task in live if task.commit_state.welcome]
        if not held or len({view.group_id for view in held}) > 1:
            return
        view = max(held, key=lambda view: view.epoch)
        later = [v for v, _ in self.views.values() if v.group_id == view.group_id]
        offers = (task.follower._offer for task in live if task.follower._offer)
        views = [each for each in later if each.epoch >= view.epoch]
        views += [view.after(o.verdict) for o in offers if o.verdict.epoch == view.epoch + 1]

        def has_majority(view):
            tasks = list(map(task_of, view.members))
            counted = [t for t in tasks if t.is_member_of(view) or t.was_dismissed_early(view)]
            return 2 * len(counted) > len(tasks)

        assert not all(map(has_majority, views)), f"a majority is stuck in {view}"

    def record(self, task, kind, outcome):
        view, call = task.commit_state.view, task.commit_state.returned
        assert self.members_of[view.group_id, view.version] == view.members
        if isinstance(outcome, Exception):
            # The task with the bad argument raises its own error, whatever the others raise.
            outcome = Exception if kind == "bad argument" else type(outcome)
        outcomes = self.outcomes.setdefault((view.group_id, call), {})
        outcomes[task] = (kind, outcome, view.version)
        binding = {t: o for t, o in outcomes.items() if call <= self.removed_after.get(t, call)}
        assert len(set(binding.values())) <= 1, f"call {call} has several outcomes: {binding}"
