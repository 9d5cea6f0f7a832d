"""Plan DeepSeek-V3's weight sync, from pp=16,ep=16 to dp=8,tp=32 on 256 other ranks.

    python -m benchmarks.model_sync [--topology h100] [--keep FOLDER]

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
from planner.units import bytes_text

TRAINING = """\
mesh = "pp=16,ep=16"

[stages]
axis = "pp"

[tensors]
"model.embed_tokens.weight" = { layout = "R", stage = "first" }
"model.norm.weight" = { layout = "R", stage = "last" }
"lm_head.weight" = { layout = "R", stage = "last" }
"*.mlp.experts.*" = "S(0)"
"*" = "R"
"""
SERVING = """\
mesh = "dp=8,tp=32@256-511"

[tensors]
"*.experts.down_proj" = "R,S(2)"
"*.experts.*" = "R,S(1)"
"*.q_b_proj.weight" = { layout = "R,S(0)", heads = 128 }
"*.kv_b_proj.weight" = { layout = "R,S(0)", heads = 128 }
"*.o_proj.weight" = { layout = "R,S(1)", heads = 128 }
"*.down_proj.weight" = "R,S(1)"
"*.gate_proj.weight" = "R,S(0)"
"*.up_proj.weight" = "R,S(0)"
"model.embed_tokens.weight" = "R,S(0)"
"lm_head.weight" = "R,S(0)"
"*" = "R,R"
"""


def deepseek_v3():
    """Return the model's shapes in bfloat16, with each layer's 256 experts in three stacks."""
    hidden, vocabulary = 7168, 129280
    shapes = {
        "model.embed_tokens.weight": [vocabulary, hidden],
        "model.norm.weight": [hidden],
        "lm_head.weight": [vocabulary, hidden],
    }
    for index in range(61):
        layer = {
            "input_layernorm.weight": [hidden],
            "post_attention_layernorm.weight": [hidden],
            "self_attn.q_a_proj.weight": [1536, hidden],
            "self_attn.q_a_layernorm.weight": [1536],
            "self_attn.q_b_proj.weight": [128 * 192, 1536],
            "self_attn.kv_a_proj_with_mqa.weight": [576, hidden],
            "self_attn.kv_a_layernorm.weight": [512],
            "self_attn.kv_b_proj.weight": [128 * 256, 512],
            "self_attn.o_proj.weight": [hidden, 128 * 128],
        }
        mlp, width = ("mlp", 18432) if index < 3 else ("mlp.shared_experts", 2048)
        for name in ("gate_proj", "up_proj", "down_proj"):
            shape = [hidden, width] if name == "down_proj" else [width, hidden]
            layer[f"{mlp}.{name}.weight"] = shape
            if index >= 3:
                layer[f"mlp.experts.{name}"] = [256, *shape]
        if index >= 3:
            layer |= {"mlp.gate.weight": [256, hidden], "mlp.gate.e_score_correction_bias": [256]}
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {name: {"shape": shape, "dtype": "bfloat16"} for name, shape in shapes.items()}


def floor_and_direct(sources, targets):
    """Return the most that a target needs, and the most that a source sends with no relays."""
    needed, sent = Counter(), Counter()
    for (src, dst), count in Counter(zip(sources.values(), targets.values())).items():
        sizes = {r: math.prod(dst.local_shape(r)) * 2 * count for r in dst.mesh.process_ids}
        needed.update(sizes)
        sent.update(dict.fromkeys(src.mesh.process_ids, sum(sizes.values()) / src.mesh.size))
    return max(needed.values()), max(sent.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--topology", help="also passed to reshard model")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the three inputs")
    given = parser.parse_args()
    model = deepseek_v3()
    with tempfile.TemporaryDirectory() as temporary:
        folder = given.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        texts = {"shapes.json": json.dumps(model), "train.toml": TRAINING, "serve.toml": SERVING}
        shapes, src, dst = paths = [folder / name for name in texts]
        for path in paths:
            path.write_text(texts[path.name])
        command = [sys.executable, "-m", "planner", "model", shapes, "--src", src, "--dst", dst]
        command += ["--format", "json", *(["--topology", given.topology] if given.topology else [])]
        times = []
        for _ in range(5):
            began = time.perf_counter()
            report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            times.append(time.perf_counter() - began)
        floor, direct = floor_and_direct(*(Rules.load(path).layouts(model) for path in (src, dst)))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    assert report["floor_bytes"] == floor
    busiest = max(max(rank["sent_bytes"], rank["received_bytes"]) for rank in report["ranks"])
    print(f"{len(model)} tensors, {bytes_text(report['model_bytes'])}, 512 ranks")
    print(f"planning          {statistics.median(times):.2f} s (median of 5; target 5 s)")
    print(f"peak memory       {bytes_text(peak)} (target 1 GiB)")
    print(f"floor             {bytes_text(floor)}")
    print(f"busiest rank      {busiest / floor:.3f}x the floor (target 1.05x)")
    print(f"direct sends      {direct / floor:.3f}x")
    print(f"gather, broadcast {report['gather_then_broadcast']['busiest_bytes'] / floor:.1f}x")


if __name__ == "__main__":
    main()
