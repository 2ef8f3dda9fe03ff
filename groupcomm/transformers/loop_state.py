"""The state that a trainer keeps beside its model and its optimizer, for newcomers and resumes."""

import copy
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from transformers.integrations.integration_utils import TensorBoardCallback, default_logdir
from transformers.trainer_callback import ExportableState

from groupcomm.torch.frameworks.job import the_job
from groupcomm.transformers import private

_OWN_FIELDS = "is_local_process_zero", "is_world_process_zero", "log_history"


class LoopState:
    """Lasts for one call of `train`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._history = trainer, (0, "[]")

    def _list_stateful(self) -> list[Any]:
        trainer = self._trainer
        return [each for each in (trainer.lr_scheduler, trainer.accelerator.scaler) if each]

    def _list_callbacks(self, kind: type) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, kind)]

    def for_resume(self) -> dict[str, Any]:
        """Return what the trainer's own checkpoints lack, as JSON."""
        boards = self._list_callbacks(TensorBoardCallback)
        own = {"boards": [each.logging_dir for each in boards]} | private.counters_of(self._trainer)
        sendable: dict[str, Any] = json.loads(json.dumps(own, default=float))
        return sendable

    def follow_boards(self, state: dict[str, Any]) -> None:
        """Log into the run's first folders, so that TensorBoard shows one curve."""
        root, known = self._trainer.args.output_dir, iter(state.get("boards", ()))
        for callback in self._list_callbacks(TensorBoardCallback):
            if (folder := next(known, None)) and Path(folder).parent == Path(root, "runs"):
                callback.logging_dir = folder
            callback.logging_dir = callback.logging_dir or os.path.join(root, default_logdir())

    def resume_callbacks(self) -> None:
        """Give callbacks their saved state, such as their patience, unless the run had ended."""
        saved, alike = self._trainer.state.stateful_callbacks, defaultdict(list)
        for board in self._list_callbacks(TensorBoardCallback) if the_job().is_main else ():
            private.purge_board(board, self._trainer.state.global_step + 1)
        if saved.get("TrainerControl", {}).get("args", {}).get("should_training_stop"):
            return
        for callback in self._list_callbacks(ExportableState):
            alike[type(callback).__name__].append(callback)
        for name, callbacks in alike.items():
            states = found if isinstance(found := saved.setdefault(name, {}), list) else [found]
            for callback, state in zip(callbacks, states[-len(callbacks) :], strict=False):
                vars(callback).update(state.get("attributes", {}))

    def for_newcomer(self) -> dict[str, Any]:
        """Return all of it. A sharded run asks in every step, so the long history is cached."""
        state, exportable = self._trainer.state, self._list_callbacks(ExportableState)
        if self._history[0] != len(state.log_history):
            self._history = len(state.log_history), json.dumps(state.log_history, default=float)
        fields = {name: value for name, value in vars(state).items() if name not in _OWN_FIELDS}
        callbacks = [each.state().get("attributes", {}) for each in exportable]
        parts = [part.state_dict() for part in self._list_stateful()]
        return {
            "history": self._history[1],
            "rest": (fields, callbacks, parts),
            **self.for_resume(),
        }

    def load(self, state: dict[str, Any]) -> None:
        """Undo `for_newcomer`, but for the counters."""
        fields, callbacks, parts = copy.deepcopy(state["rest"])
        vars(self._trainer.state).update(fields, log_history=json.loads(state["history"]))
        for part, saved in zip(self._list_stateful(), parts, strict=True):
            part.load_state_dict(saved)
        for callback, own in zip(self._list_callbacks(ExportableState), callbacks, strict=True):
            vars(callback).update(own)
        self.follow_boards(state)
