"""s3fs against moto, with failed and slow requests and killed runs. See .ci/checks/s3.

boto3 puts the inputs there and fetches the outputs, which must equal those written on a disk.
"""

import os
import subprocess
import sys
import threading
import time

import boto3
import pytest

from planner import PlanError
from planner.checkpoint import CheckpointError, convert, load_sharded, save_sharded, verify
from planner.checkpoint.storage import uploads
from planner.model import Rules
from tests.checkpoint import deliveries, stores
from tests.checkpoint.deliveries import files_in
from tests.support.hub import mock_hub
from tests.support.launch import start
from tests.support.s3 import BUCKET, MockS3

IN, OUT = f"s3://{BUCKET}/in", f"s3://{BUCKET}/out"


class Bucket(MockS3):
    def __init__(self):
        super().__init__()
        self.client = boto3.client("s3")
        self.client.create_bucket(Bucket=BUCKET)

    def put(self, folder, files):
        for name, data in files.items():
            self.client.put_object(Bucket=BUCKET, Key=f"{folder}/{name}", Body=data)
        self.requests.clear()

    def keys(self, prefix):
        self.fault = lambda request: None
        listed = self.client.list_objects_v2(Bucket=BUCKET, Prefix=prefix)
        return [it["Key"] for it in listed.get("Contents", [])]

    def get(self, folder):
        keys = self.keys(f"{folder}/")
        bodies = (self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys)
        return dict(zip([key.removeprefix(f"{folder}/") for key in keys], bodies))

    def open_uploads(self):
        return self.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])

    def empty(self, prefix=""):
        for key in self.keys(prefix):
            self.client.delete_object(Bucket=BUCKET, Key=key)
        for it in self.open_uploads():
            self.client.abort_multipart_upload(
                Bucket=BUCKET, Key=it["Key"], UploadId=it["UploadId"]
            )


@pytest.fixture(scope="module")
def server():
    yield (bucket := Bucket())
    bucket.close()


@pytest.fixture
def s3(server):
    server.empty()
    return server


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Two ranks' files of 18 MiB, which take several parts, and the rules of another such cut."""
    home = tmp_path_factory.mktemp("large")
    path = stores.write(home / "plain/model.safetensors", deliveries.large_model(36))
    convert(path, home / "in", to=stores.small_rules(home, 3))
    convert(path, home / "out", to=(rules := stores.small_rules(home, 2)))
    return files_in(home / "in"), rules, files_in(home / "out")


def is_read(request):
    return request.method == "GET" and request.key.startswith("in/rank")


def is_part(request):
    return "partNumber" in request.query


@pytest.mark.parametrize("case", deliveries.CASES)
def test_the_bytes_are_those_on_a_disk(case, s3, tmp_path):
    path, options, expected = deliveries.prepared(case, tmp_path)
    s3.put("in", files_in(path))
    convert(IN, OUT, **options)
    assert s3.get("out") == expected


@pytest.mark.parametrize("max_memory", ["1GiB", "100MiB"])
def test_large_files_go_by_ranges_and_parts_several_at_a_time(s3, large, max_memory):
    inputs, rules, expected = large
    s3.put("in", inputs)
    waiting, most = {is_read: [], is_part: []}, {is_read: 0, is_part: 0}

    def slow(request):
        for kind in (it for it in waiting if it(request)):
            waiting[kind].append(request)
            most[kind] = max(most[kind], len(waiting[kind]))
            time.sleep(0.3)
            waiting[kind].pop()

    s3.fault = slow
    convert(IN, OUT, to=rules, max_memory=max_memory)
    reads, changes = list(filter(is_read, s3.requests)), [it for it in s3.requests if it.changes]
    assert s3.get("out") == expected and not s3.open_uploads()
    assert all(it.range for it in reads) and min(most.values()) > 1
    assert [it.key for it in changes if "unfinished" not in it.key][-1] == "out/manifest.json"
    assert any("parked" in it.key for it in changes) == (max_memory == "100MiB")
    assert sum(it.length for it in reads) < 1.05 * sum(map(len, inputs.values()))
    assert len(reads) < (20 if max_memory == "1GiB" else 100)


def test_parked_parts_are_never_left(s3, large, tmp_path, fails):
    """Eight files of one part each, which this limit can neither hold nor have open together."""
    path = stores.write(tmp_path / "plain/model.safetensors", deliveries.large_model(36))
    s3.put("in", large[0])
    convert(path, expected := tmp_path / "eight", to=(rules := stores.small_rules(tmp_path, 8)))
    command = "convert", IN, OUT, "--to", rules, "--max-memory", "100MiB"
    s3.fault = lambda it: 500 if it.method == "GET" and "/rank-00005" in it.key else None
    fails(2, ["injected"], *command)
    assert s3.get("out") == {}
    assert stores.reshard(*command) == 0
    assert s3.get("out") == files_in(expected)


def test_parts_in_order_as_other_stores_take_them(s3, large, monkeypatch, fails):
    """This goes through s3fs's file objects, which are built as those of gcsfs and adlfs are."""
    monkeypatch.setattr(uploads, "_is_s3", lambda url: False)
    inputs, rules, expected = large
    s3.put("in", inputs)
    s3.fault = lambda it: 500 if "partNumber=2" in it.query else None
    fails(2, ["injected"], "convert", IN, OUT, "--to", rules, "--max-memory", "100MiB")
    assert s3.get("out") == {} and not s3.open_uploads()
    convert(IN, OUT, to=rules, max_memory="100MiB")
    assert s3.get("out") == expected


def test_a_file_over_plain_http(s3, plain, tmp_path):
    s3.client.put_object(
        Bucket=BUCKET, Key="a/w.safetensors", Body=plain.read_bytes(), ACL="public-read"
    )
    s3.fault = lambda it: 404 if it.key != "a/w.safetensors" else None
    url = f"{os.environ['AWS_ENDPOINT_URL']}/{BUCKET}/a/w.safetensors"
    convert(url, tmp_path / "out", merge=True)
    assert stores.same_bits(stores.read(tmp_path / "out/model.safetensors"), stores.read(plain))
    s3.fault = lambda it: (
        None if it.key == "a/w.safetensors" else 503 if "config" in it.key else 404
    )
    with pytest.raises(PlanError, match=r"config\.json: 503"):
        verify(url)


def test_a_model_on_a_hub(server, tmp_path):
    path, options, expected = deliveries.prepared("hf in parts to one file", tmp_path)
    with mock_hub("org/model", files_in(path)) as endpoint:
        settings = {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hf")}
        absent, found = (
            subprocess.run(
                [sys.executable, "-m", "planner", "convert", url, tmp_path / "out", "--merge"],
                env=os.environ | settings | {"HF_TOKEN": "dummy"},
                capture_output=True,
                text=True,
            )
            for url in ("hf://org/other", "hf://org/model@v1")
        )
    assert "hf://org/other: No such file" in absent.stderr
    assert found.returncode == 0, found.stderr
    assert options == {"merge": True} and files_in(tmp_path / "out") == expected


def test_nothing_is_staged_on_the_local_disk(s3, large):
    """Under this limit, the first byte written to any file would end the process."""
    inputs, rules, expected = large
    s3.put("in", inputs)
    command = [sys.executable, "-B", "-m", "planner", "convert", IN, OUT, "--to", rules]
    limited = ["bash", "-c", 'ulimit -f 0 && exec "$@"', "-", *command]
    done = subprocess.run(limited, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert s3.get("out") == expected


@pytest.mark.parametrize("fault", [503, "cut"])
def test_the_driver_retries_what_fails_once(s3, large, fault):
    inputs, rules, expected = large
    s3.put("in", inputs)
    failed = set()

    def once(request):
        if (is_read(request) or (fault != "cut" and request.changes)) and request not in failed:
            failed.add(request)
            return fault

    s3.fault = once
    convert(IN, OUT, to=rules)
    assert s3.get("out") == expected and len(failed) > 5


@pytest.mark.parametrize(
    "chosen",
    [
        lambda it: "list-type" in it.query,
        lambda it: is_read(it) and it.length > 2**20,
        lambda it: it.query == "uploads",
        lambda it: "partNumber=2" in it.query and "00001" in it.key,
        lambda it: it.method == "POST" and "uploadId" in it.query and "00001" in it.key,
        lambda it: it.method == "PUT" and it.key == "out/manifest.json",
    ],
    ids=["list", "read", "begin", "part", "complete", "manifest"],
)
def test_a_request_that_keeps_failing_leaves_nothing(s3, large, chosen, fails):
    inputs, rules, _ = large
    s3.put("in", inputs)
    s3.fault = lambda request: 500 if chosen(request) else None
    fails(2, ["cannot ", f"s3://{BUCKET}/", "injected"], "convert", IN, OUT, "--to", rules)
    assert s3.get("out") == {} and not s3.open_uploads()


def test_a_config_that_may_not_be_read_is_not_taken_for_none(s3, tmp_path, fails):
    s3.put("in", files_in(deliveries.llama(tmp_path)))
    s3.fault = lambda request: 403 if request.key == "in/config.json" else None
    fails(2, ["in/config.json"], "convert", IN, OUT, "--merge")
    s3.fault = lambda request: 403
    fails(2, [IN, "denies access"], "verify", IN)


def test_a_bucket_is_never_created(s3, plain, fails):
    fails(
        2, ["s3://misspelt/out", "does not exist"], "convert", plain, "s3://misspelt/out", "--merge"
    )
    assert [it["Name"] for it in s3.client.list_buckets()["Buckets"]] == [BUCKET]


def test_force_keeps_the_only_good_copy(s3, plain, sharded, fails):
    s3.put("out", files_in(sharded))
    fails(2, ["has a checkpoint"], "convert", plain, OUT, "--merge", "--force")
    assert not any(it.changes for it in s3.requests)


@pytest.mark.parametrize(
    ("goal", "chosen"),
    [
        ("--to", is_part),
        ("--to", lambda it: it.method == "POST" and "uploadId" in it.query and "00001" in it.key),
        ("--to", lambda it: it.key == "out/manifest.json"),
        ("--merge", lambda it: it.method == "POST" and "uploadId" in it.query),
    ],
    ids=["in a part", "between files", "before the manifest", "before the merged file"],
)
def test_a_killed_run_leaves_nothing_that_loads(s3, large, goal, chosen):
    inputs, rules, expected = large
    s3.put("in", inputs)
    reached, killed = threading.Event(), threading.Event()

    def hold(request):
        if request.changes and chosen(request):
            reached.set()
            killed.wait()
            return 500

    s3.fault = hold
    options = ["--to", rules, "--max-memory", "100MiB"] if goal == "--to" else [goal]
    with subprocess.Popen([sys.executable, "-m", "planner", "convert", IN, OUT, *options]) as run:
        was_reached = reached.wait(200)
        run.kill()
    killed.set()
    assert was_reached and not {"manifest.json", "model.safetensors"} & s3.get("out").keys()
    with pytest.raises(CheckpointError, match="unfinished"):
        verify(OUT)
    with pytest.raises(PlanError, match="--force"):
        convert(IN, OUT, to=rules)
    convert(IN, OUT, to=rules, force=True)
    assert s3.get("out") == expected


def test_two_ranks_share_a_conversion_between_urls(s3, large):
    inputs, rules, expected = large
    s3.put("in", inputs)
    command = "-m", "planner", "convert", IN, OUT, "--to", rules
    s3.fault = lambda request: 500 if is_part(request) and "00001" in request.key else None
    done = start(2, *command)
    assert done.returncode == 2 and done.stderr.count("error: ") == 1, done.stderr
    assert s3.get("out") == {} and not s3.open_uploads()
    done = start(2, *command)
    assert done.returncode == 0, done.stderr
    assert s3.get("out") == expected


def test_inspect_and_model_read_only_headers(s3, large, tmp_path):
    inputs, rules, _ = large
    s3.put("in", inputs)
    assert stores.reshard("inspect", IN) == 0
    assert stores.reshard("model", IN, "--src", rules, "--dst", rules) == 0
    assert 0 < sum(it.length for it in s3.requests) < 2**19


def test_ranks_save_and_load(s3, tmp_path):
    model, rules = stores.small_model(), Rules.load(stores.small_rules(tmp_path, 2))
    shards = {rank: stores.small_shards(model, rank, 2) for rank in range(2)}
    for place in (OUT, tmp_path / "out"):
        save_sharded(place, shards, rules.layouts(model))
    assert s3.get("out") == files_in(tmp_path / "out")
    loaded = load_sharded(OUT, stores.small_rules(tmp_path, 3), rank=2)
    assert stores.same_bits(loaded, stores.small_shards(model, 2, 3))


def test_transformers_model_is_filled_from_a_url(s3, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    from planner.interop.torch import load

    s3.put("in", files_in(folder := deliveries.llama(tmp_path)))
    model, blank = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    for parameter in blank.parameters():
        parameter.data.zero_()
    load(IN, blank)
    tokens = torch.arange(5)[None]
    assert torch.equal(blank(tokens).logits, model(tokens).logits)
