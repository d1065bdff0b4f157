"""A site's disclosures, its policy and its log, against any server."""

import json
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import dp_accounting
import made_up
import numpy as np
import pytest
import sites
import tiny
import yaml
from flwr.app import Context, RecordDict
from flwr.common import Code, GetPropertiesIns, serde
from flwr.proto.transport_pb2 import ClientMessage
from processes import ends, forked, free_port, says

import flwr_baselines
from clients import Client
from clients.terms import as_config
from flwr_baselines import InputError, registry
from flwr_baselines.config.plugins import resolve
from flwr_baselines.deployment import flower_app
from flwr_baselines.deployment.handshake import Terms
from flwr_baselines.deployment.outbox import values_in
from flwr_baselines.deployment.policy import Policy

ROWS = made_up.patients()
NAMED = [row | {"patient": f"Patient Marker{k}"} for k, row in enumerate(ROWS)]


def config(overrides=None, task="classification"):
    return made_up.config(task, overrides)


def deployed(overrides=None, rows=ROWS, columns=sites.COLUMNS, task="classification"):
    """Writes c.yaml and a file for each of three sites. Returns the server's address."""
    Path("c.yaml").write_text(yaml.safe_dump(config(overrides, task).model_dump()))
    for k, name in enumerate(made_up.SITES):
        made_up.write(f"site-{k}.csv", [row for row in rows if row["site"] == name], columns)
    return f"127.0.0.1:{free_port()}"


def server(address, *options):
    return forked(
        "server", "c.yaml", "--set", "data=none", "--address", address, "--out", "out", *options
    )


def site(k, address, *options):
    own = "--id", k, "--data", f"site-{k}.csv", "--state", f"state-{k}"
    return forked("client", "c.yaml", *own, "--address", address, *options)


def test_a_column_of_names_is_refused_before_the_site_connects():
    address = deployed(rows=NAMED, columns=["patient", *sites.COLUMNS])
    with socket.create_server(("127.0.0.1", int(address.split(":")[1]))) as listener:
        with site(0, address) as process:
            output = ends(process, 2)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "the column patient has another value in most rows" in output and "Marker" not in output


@pytest.mark.parametrize("count", [12, 90])
def test_of_a_target_in_whole_numbers_only_count_mean_and_deviation_are_sent(count, caplog):
    rows = [row | {"level": round(row["level"])} for row in ROWS[:count]]
    client = sites.client(config(task="regression"), rows, [*sites.COLUMNS[:3], "level"])
    own = sites.hello_of(client).holding.own
    (summary,) = own.profile.targets.values()
    assert own.classes == ["level"] and not summary.names and len(summary.spreads) == 1
    assert Terms.agreed([own], None, "a" * 32).encoding.targets == "standardised"
    assert "The target level is read as numbers" in caplog.text


def test_classes_in_whole_numbers_are_still_named():
    client = sites.client(config({"data.target": "old"}), ROWS[:6], ["age", "dose", "ward", "old"])
    assert sites.hello_of(client).holding.own.classes == ["0", "1"]


@pytest.mark.parametrize(
    ("private", "policy", "is_sent"),
    [(False, {}, True), (True, {}, False), (True, {"send_statistics": True}, True)],
)
def test_a_metrics_histogram_is_not_sent_under_privacy(private, policy, is_sent):
    own = config({"evaluation.metrics": "auroc"} | (sites.DP_SGD if private else {}))
    reply = sites.Server(own, client := sites.client(own, **policy)).evaluate(client)
    assert ("auroc" in json.loads(reply.metrics["tallies"])["holdout"][3]) == is_sent


def test_under_dp_sgd_a_site_answers_no_poll_and_sends_no_loss():
    asking = sites.Server(own := config(sites.DP_SGD), client := sites.client(own))
    for reply in (asking.evaluate(client, poll=True), asking.fit(client, only_a_question=True)):
        assert "an answer about its data has no noise" in reply.status.message and not reply.metrics
    trained = asking.fit(client)
    assert trained.status.code == Code.OK and "train_loss" not in trained.metrics
    assert "mix its examples" in asking.fit(client, **terms_config("fedlc")).status.message


def terms_config(name):
    return as_config([resolve(registry.TERMS[name], name)()])


def epsilon_of(rounds, examples, multiplier=1.5):
    step = dp_accounting.PoissonSampledDpEvent(
        8 / examples, dp_accounting.GaussianDpEvent(multiplier)
    )
    steps = rounds * -(-examples // 8)
    return dp_accounting.rdp.RdpAccountant().compose(step, steps).get_epsilon(1e-5)


def test_a_site_stops_at_the_rounds_of_its_own_config_and_logs_epsilon():
    address = deployed(
        sites.DP_SGD | {"rounds": 2, "clients_per_round": 3, "evaluation.metrics": "auroc"}
    )
    with (
        server(address, "--set", "rounds=40") as asking,
        site(0, address) as first,
        site(1, address),
        site(2, address),
    ):
        assert "it refuses: this site has trained the 2 rounds of DP-SGD" in ends(asking, 1)
        says(first, "Client 0 refuses: this site has trained the 2 rounds")
    assert len(lines := tiny.lines("out")) == 2
    assert "val_accuracy" in lines[-1] and "val_auroc" not in lines[-1]
    updates = [line for line in sites.sent("state-0") if line["kind"] == "update"]
    examples = updates[0]["values"]["num_examples"]
    assert [line["epsilon"] for line in updates] == pytest.approx(
        [epsilon_of(n, examples) for n in (1, 2)]
    )


def test_max_epsilon_holds_across_restarts_and_runs_and_a_repeat_is_free():
    own = config(sites.DP_SGD | {"rounds": 50, "privacy.delta": 0.5})
    examples = sites.hello_of(sites.client(own)).holding.examples
    limit = {"max_epsilon": (epsilon_of(3, examples) + epsilon_of(4, examples)) / 2}
    asking = sites.Server(own, client := sites.client(own, **limit))
    first = asking.fit(client)
    assert all(
        asking.fit(sites.client(own, **limit)).parameters == first.parameters for _ in "abcd"
    )
    assert asking.fit(client, shift=0.01).status.code == Code.OK  # Round 1 again, and it counts.
    restarted = sites.client(own, **limit)
    another = sites.Server(own, restarted, run="b" * 32)
    assert another.fit(restarted).parameters != first.parameters
    assert "this site's policy allows" in another.fit(restarted, 2).status.message
    assert sites.sent()[-1]["epsilon"] == pytest.approx(epsilon_of(3, examples))


def test_two_instructions_never_share_their_noise():
    """With the same noise at two multipliers, the server could subtract it."""
    own = config(sites.DP_SGD | {"client.max_steps": 1, "privacy.clip": 1e-3})
    asking = sites.Server(own, client := sites.client(own))
    replies = (asking.fit(client, noise_multiplier_for_epsilon=z) for z in (1e5, 2e5))
    first, second = (
        np.frombuffer(each.parameters.tensors[2][128:], np.float32) for each in replies
    )
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


def test_max_rounds_counts_without_privacy_too():
    asking = sites.Server(own := config(), client := sites.client(own, max_rounds=2))
    messages = [asking.fit(client, number).status.message for number in (1, 2, 2, 3)]
    assert messages[:3] == ["Success"] * 3 and "the 2 rounds that its policy allows" in messages[3]
    Path("state/spent-0.json").write_text("[")
    assert "count of its rounds is damaged" in asking.fit(client, 3).status.message


def test_min_count_holds_back_rare_categories_statistics_and_scores():
    rows = [row | {"dose": ""} for row in ROWS]
    rows[:3] = [row | {"ward": "isolation"} for row in ROWS[:3]]
    own = config({"data.test": 0, "partition.holdout": 0.05})
    assert "isolation" in sites.hello_of(sites.client(own, rows)).model_dump_json()
    client = sites.client(own, rows, min_count=5)
    features = sites.hello_of(client).holding.own.profile.features
    assert features["ward"].names == [["a", "b", "c"]]
    assert features["age"].spreads and not features["dose"].spreads
    asking = sites.Server(own, client)
    assert asking.fit(client).status.code == Code.OK
    scored = asking.evaluate(client)
    assert (scored.num_examples, scored.metrics) == (0, {"tallies": "{}", "withheld": True})
    with pytest.raises(InputError, match=r"The class maybe has [01]; remove it") as refusal:
        sites.client(own, [ROWS[0] | {"ill": "maybe"}, *ROWS], min_count=5)
    assert "maybe" not in refusal.value.reason


def test_min_count_holds_back_rare_characters():
    rows = [{"text": "Ж", "topic": "fee"}, *made_up.messages()]
    own = config({"data.test": 0}, "text")
    for min_count, is_sent in ((1, True), (3, False)):
        client = sites.client(own, rows, ["text", "topic"], min_count=min_count)
        alphabet = sites.hello_of(client).holding.own.profile.alphabet
        assert ("Ж" in alphabet) == is_sent and "e" in alphabet


def test_with_a_policy_an_errors_text_stays_at_the_site(monkeypatch, caplog):
    asking = sites.Server(own := config(), client := sites.client(own, max_rounds=9))
    monkeypatch.setattr(Client, "train", lambda self, ctx: int("Patient Marker7"))
    assert asking.fit(client).status.message == "ValueError, which the site's own log describes"
    assert "Marker7" in caplog.text


@pytest.mark.parametrize(
    ("policy", "assignments", "reason"),
    [
        ("max_epsilon: 3", "privacy=none", "needs privacy.level example"),
        ("max_epsilon: 3", "privacy.level=client", "needs privacy.level example"),
        ("require_secure_aggregation: yes", "", "requires secure_aggregation"),
        ("max_epsilom: 3", "", "InputError, which the site's own log describes"),
    ],
)
def test_a_supernodes_policy_holds_against_any_submitted_config(policy, assignments, reason):
    deployed(sites.DP_SGD)
    Path("policy.yaml").write_text(policy)
    node = {"partition-id": 0, "data": "site-0.csv", "state": "state", "policy": "policy.yaml"}
    context = Context(1, 1, node, RecordDict(), {"config": "c.yaml", "set": assignments})
    client = flower_app._make_client(context)
    assert reason in client.get_properties(GetPropertiesIns({})).properties["declines"]
    assert (
        client.fit(None).status.code != Code.OK and reason in sites.sent()[0]["values"]["declines"]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_round: 3", r"line 1: max_round: unknown key; did you mean max_rounds\?"),
        ("min_count: 5\nmax_epsilon: -1", "line 2: max_epsilon: it should be greater than 0"),
        ("max_epsilon: yes", "max_epsilon: it should be a valid number"),
        ("min_sites: 2", "min_sites: it should be greater than or equal to 3"),
        ("max_epsilon:", "max_epsilon: has no value"),
        ("", "holds no settings"),
    ],
)
def test_a_fault_in_a_policy_is_named(text, message):
    Path("p.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        Policy.read(Path("p.yaml"))


@contextmanager
def recording(address):
    """A proxy. Yields its address, and what each connection has sent to the server."""
    streams = []

    def carry(source, target, kept):
        with suppress(OSError), source:
            while chunk := source.recv(2**16):
                kept.extend(chunk)
                target.sendall(chunk)

    def serve(listener):
        with suppress(OSError):
            while near := listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", int(address.split(":")[1])))
                streams.append(bytearray())
                for ends_ in ((near, far, streams[-1]), (far, near, bytearray())):
                    threading.Thread(target=carry, args=ends_, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=(listener,), daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", streams


def messages_in(stream):
    """The gRPC messages in the DATA frames of HTTP/2, as sent.jsonl should show them."""
    frames, data = bytes(stream[24:]), b""
    while frames:
        end = 9 + int.from_bytes(frames[:3])
        data, frames = data + (frames[9:end] if frames[3] == 0 else b""), frames[end:]
    while data:
        end = 5 + int.from_bytes(data[1:5])
        message, data = ClientMessage.FromString(data[5:end]), data[end:]
        kind = message.WhichOneof("msg")
        reply = getattr(serde, f"{kind}_from_proto")(getattr(message, kind))
        yield values_in(reply), [*map(len, reply.parameters.tensors)] if kind == "fit_res" else []


@pytest.mark.parametrize("is_strict", [False, True])
def test_no_marker_crosses_the_socket_and_every_message_is_in_the_log(is_strict):
    rows = [NAMED[0] | {"ward": "markerward", "dose": 2718.2818}, *NAMED[1:]]
    Path("e.yaml").write_text(sites.ENCODING)
    Path("p.yaml").write_text("send_statistics: false" if is_strict else "min_count: 2")
    keys = {"data.encoding": "e.yaml", "secure_aggregation": True} if is_strict else {}
    keys |= {"data.ignore": None if is_strict else "patient", "clients_per_round": 3}
    address = deployed(keys, rows, ["patient", *sites.COLUMNS])
    with site(0, address, "--policy", "p.yaml", "--dry-run") as rehearsal:
        printed = ends(rehearsal)
    with server(address) as running, recording(address) as (proxy, streams):
        says(running, "Listening")
        with site(0, proxy, "--policy", "p.yaml") as watched, site(1, address), site(2, address):
            ends(running), ends(watched)
    (stream,), log = streams, sites.sent("state-0")
    markers = [b"marker", b"2718.28", *(struct.pack(form, 2718.2818) for form in ("<d", "<f"))]
    assert not any(marker in bytes(stream).lower() or marker in stream for marker in markers)
    assert b'"ill"' in stream  # The recording would show a name.
    assert list(messages_in(stream)) == [(e["values"], [*e["tensor_bytes"].values()]) for e in log]
    assert (
        json.loads(printed[printed.index("{") :])["hello"]["holding"]
        == log[0]["values"]["hello"]["holding"]
    )
    assert ("train_loss" in json.dumps(log)) != is_strict
    if is_strict:
        assert {line["values"].get("tallies") or None for line in log} == {None}
        assert log[0]["values"]["hello"]["holding"]["own"]["profile"] is None
        assert tiny.summary("out")["unscored_clients"] == [0]
        simulated = made_up.run(
            "classification",
            "simulated",
            keys | {"data.root": made_up.write("all.csv", rows, ["site", *sites.COLUMNS])},
        )
        assert tiny.summary("out")["weights_sha256"] == simulated["weights_sha256"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Age", "height", "has the column height, which is no input"),
        ('"yes"', '"maybe"', "differ in the target 'yes'"),
        ('"yes"', "yes", "put it in quotation marks"),
        ("std: 20", "std: 0", "numbers.Age.std: it should be greater than 0"),
        ("classes", "clases", "did you mean classes"),
    ],
)
def test_an_encoding_that_does_not_fit_is_refused(old, new, message):
    Path("e.yaml").write_text(sites.ENCODING.replace(old, new))
    with pytest.raises(InputError, match=message):
        made_up.run("classification", "out", {"data.encoding": "e.yaml"})


def test_a_stated_encoding_gives_the_stated_inputs():
    Path("e.yaml").write_text(sites.ENCODING)
    summary = flwr_baselines.inspect(config({"data.encoding": "e.yaml", "data.test": 0}))
    expected = {
        "age": (ROWS[0]["age"] - 55) / 20,
        "dose": (ROWS[0]["dose"] - 1500) / 900,
        "ward=a": 1,
    }
    assert summary["first_examples"][0]["input"] == pytest.approx(expected, abs=1e-4)
