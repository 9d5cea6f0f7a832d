"""Sync a trainer's weights into a vLLM that is running.

In the trainer   sync.py         `EngineSync`, which updates all engines at once
                 updating.py     the steps of one engine's update
                 control.py      vLLM's own calls, over HTTP or on an LLM
                 routing.py      check what the workers ask for, and share out the work
In vLLM          plugin.py       the entry point that registers our backend
                 backend.py      a worker's steps in an update
                 layers.py       a running model's tensors, as they were before vLLM repacked them
                 needs.py        what the model's loader does with each of the trainer's tensors
                 reloading.py    have vLLM repack the new tensors into the running ones
In both          links.py        sockets, whose two ends prove that they have one secret
                 meeting.py      the trainer's ranks and one engine's workers, for one update
                 transfer.py     run a rank's share of the plan over links

vLLM imports this package in each of its processes, so the names load on first use.
"""

from typing import TYPE_CHECKING

from planner import lazy

if TYPE_CHECKING:
    from planner.interop.vllm.sync import EngineSync as EngineSync
    from planner.interop.vllm.sync import SyncError as SyncError
    from planner.interop.vllm.sync import Update as Update

lazy.export(__name__, {"EngineSync": "sync", "SyncError": "sync", "Update": "sync"})
