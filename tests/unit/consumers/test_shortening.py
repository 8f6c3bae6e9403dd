"""An event that is over RabbitMQ's `max_message_size` loses as little as it must."""

import msgspec

from broker.consumers.event_publisher import _ever_shorter
from broker.messages.events import JobState

LONG = "é" * 5000


def test_the_last_form_of_the_largest_event_is_under_4_kib_and_says_where_its_result_is():
    lists = dict.fromkeys(("unmatched", "missing", "skipped"), (LONG,))
    event = {
        "type": "job.state",
        "tenant": "t",
        "job_id": "j",
        "time": "2026-01-01T00:00:00Z",
        "seq": 4,
        "state": "completed",
        "attempt": 1,
        "message": LONG,
        "placement": LONG,
        "labels": {"k": LONG},
        "result": [LONG],
        "usage": {"cpu_seconds": 7, "steps": [{"step": str(number)} for number in range(1000)]},
        "outputs": {"count": 0, "size": 0, "files": [], "error": LONG, **lists},
    }
    bodies = [msgspec.json.encode(fields) for fields in _ever_shorter(event)]
    forms = [msgspec.json.decode(body, type=JobState) for body in bodies]

    kept = [(bool(form.labels), bool(form.result)) for form in forms]
    assert kept == [(True, True), (False, True), (True, False), (False, False)]
    assert all(form.result or "`history` has it" in form.result_error for form in forms)
    assert len(bodies[-1]) < 4096 and forms[-1].usage.cpu_seconds == 7
