"""Plan DeepSeek-V3's weight sync, from megatron on 256 ranks to vllm on 256 others.

    python -m benchmarks.model_sync [--topology h100] [--src RULES] [--dst RULES]

It times the whole `reshard model` command in a new process, and checks its busiest rank against a
floor and against direct sends, both worked out here from the layouts alone.
"""

import argparse
import json
import math
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from planner.model import Rules
from planner.model.from_config import config_specs
from planner.model.stored.both_ways import stored_model
from planner.units import bytes_text

# The sizes in the config.json of deepseek-ai/DeepSeek-V3, in bfloat16 as a trainer holds it.
CONFIG = {
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "tie_word_embeddings": False,
}


def floor_and_direct(sources, targets):
    """Return the most that a target needs, and the most that a source sends with no relays."""
    needed, sent = Counter(), Counter()
    for (src, dst), count in Counter((sources[name], targets[name]) for name in targets).items():
        each = dst.dtype.itemsize * count
        sizes = {r: math.prod(dst.local_shape(r)) * each for r in dst.mesh.process_ids}
        needed.update(sizes)
        sent.update(dict.fromkeys(src.mesh.process_ids, sum(sizes.values()) / src.mesh.size))
    return max(needed.values()), max(sent.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--topology", help="also passed to reshard model")
    parser.add_argument("--src", default="megatron:pp=16,ep=16")
    parser.add_argument("--dst", default="vllm:replicas=8,tp=32@256-511")
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (config := Path(temporary) / "config.json").write_text(json.dumps(CONFIG))
        command = [sys.executable, "-m", "planner", "model", config]
        command += ["--src", given.src, "--dst", given.dst]
        command += ["--format", "json", *(["--topology", given.topology] if given.topology else [])]
        times = []
        for _ in range(given.runs):
            began = time.perf_counter()
            report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            times.append(time.perf_counter() - began)
    model = config_specs(CONFIG)
    ends = [stored_model(model, Rules.load(it, config=CONFIG)) for it in (given.src, given.dst)]
    floor, direct = floor_and_direct(*(end.layouts for end in ends))
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    assert report["floor_bytes"] >= floor  # ours also knows what the sources must send
    busiest = max(max(rank["sent_bytes"], rank["received_bytes"]) for rank in report["ranks"])
    print(
        f"{len(model)} tensors, {bytes_text(report['model_bytes'])}, {len(report['ranks'])} ranks"
    )
    print(f"planning          {statistics.median(times):.2f} s (median)")
    print(f"CPU time          {(usage.ru_utime + usage.ru_stime) / given.runs:.2f} s (mean)")
    print(f"peak memory       {bytes_text(peak)}")
    print(f"floor             {bytes_text(floor)}")
    print(f"busiest rank      {busiest / floor:.3f}x the floor")
    print(f"direct sends      {direct / floor:.3f}x")
    print(f"gather, broadcast {report['gather_then_broadcast']['busiest_bytes'] / floor:.1f}x")


if __name__ == "__main__":
    main()
