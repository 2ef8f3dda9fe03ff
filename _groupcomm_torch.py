"""Makes the "groupcomm" backend known when torch is imported.

Every user of torch pays for this module, so it lies outside the package and imports none of it
until a program names the backend. Calls that name another backend pass through unchanged.
"""

import functools
from typing import Any

NAME = "groupcomm"


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    # Not `register_backend`: once any plugin is registered, torch sets up "cpu:gloo" differently.
    backends: Any = dist.Backend
    backends.GROUPCOMM = NAME
    backends.backend_list.append(NAME)
    backends.backend_capability[NAME] = ["cpu", "cuda"]
    backends.backend_type_map[NAME] = dist.ProcessGroup.BackendType.CUSTOM
    c10d: Any = dist.distributed_c10d
    usual_init, usual_config = c10d.init_process_group, c10d.BackendConfig.__init__

    @functools.wraps(usual_init)
    def init_process_group(backend: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if NAME not in str(backend).lower():
            return usual_init(backend, *arguments, **keywords)
        from groupcomm.torch.backend import registration

        return registration.init_process_group(usual_init, backend, *arguments, **keywords)

    @functools.wraps(usual_config)
    def configure(self: Any, backend: Any) -> None:
        usual_config(self, backend)
        if NAME in self.device_backend_map.values():
            from groupcomm.torch.backend import registration

            registration.prepare(backend, self.device_backend_map)

    dist.init_process_group = c10d.init_process_group = init_process_group
    c10d.BackendConfig.__init__ = configure
