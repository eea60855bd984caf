"""What a message says, whatever the names in it."""

import json
import re

from hypothesis import example, given, settings
from hypothesis import strategies as st
from kinestream.sinks.notify.messages import Places, incident_message
from kinestream.stream.model.incident import ReportedIncident

from tests.activities import SECOND

PLACES = Places("http://127.0.0.1:9477/", "/data/my traces", "node1")
PIECES = "<!channel>", "<@U1>", " @here", " @everyone", "<http://x|y>", "*", "`", "&", "\x1b", "\n"
NAMES = st.lists(st.sampled_from([*PIECES, "\ud800", "\u202e"]) | st.text(), max_size=8)


def message(sort="hang", text="it hangs", job="big", host="node2", places=PLACES, **more):
    times = more.get("start_ns", 100 * SECOND), 104 * SECOND
    incident = ReportedIncident(sort, *times, text, {"metadata": {"a": "b"}}, 1, 1, 77, host, 3)
    return json.loads(incident_message(incident, job, places, more.get("is_simulated", False)))


def test_it_says_what_and_where_and_how_to_look_now_and_later():
    posted, moment = message(), "#from=99000000000&to=105000000000&process=node2%3A77"
    summary, link, footer = posted["text"].split("\n")
    assert summary == "hang in job big, rank 3, pid 77 on node2: it hangs"
    assert link == posted["kinestream"]["link"] == PLACES.page + moment
    assert f"run this on node1 and add {moment.replace('&', '&amp;')} to" in footer
    assert footer.endswith("kinestream view '/data/my traces'")
    assert "metadata" not in json.dumps(posted)


def test_an_incident_of_the_job_blames_no_process_and_an_instant_gets_a_stretch():
    posted = message("straggler", "rank 5 is late", start_ns=104 * SECOND, is_simulated=True)
    assert posted["text"].startswith("simulated straggler in job big: rank 5 is late\n")
    assert posted["kinestream"]["link"].endswith("/#from=101500000000&to=104500000000")
    assert "node2" not in json.dumps(posted)


def test_with_no_files_it_promises_no_later_look():
    assert "kinestream view" not in message(places=PLACES._replace(files=None))["text"]


def test_a_secret_in_an_exception_stays_here():
    posted = json.dumps(message(text="OSError: postgres://u:hunter2@db is down"))
    assert "hunter2" not in posted and "postgres://u:REDACTED@db" in posted


@settings(max_examples=30)
@given(NAMES.map("".join))
@example("".join(PIECES))
@example("<" * 3001)
@example("\U0001f600" * 3001)
def test_names_stay_text_and_ping_nobody(name):
    posted = message(name, name, name, name, PLACES._replace(files=f"/{name}", host=name))
    summary, link, footer = posted["blocks"]
    plain = summary["text"], *footer["elements"]
    assert all(own["type"] == "plain_text" and own["emoji"] is False for own in plain)
    assert all(0 < len(own["text"]) <= 3000 for own in (*plain, link["text"]))
    assert re.fullmatch(r"<http://[\w.:/#=&;%+~-]+\|Open this moment>", link["text"]["text"])
    lines = posted["text"].split("\n")
    assert posted["mrkdwn"] is False and len(lines) == 3
    for text in (*lines, *(own["text"] for own in plain)):
        assert not re.search(r"[<>\x00-\x1f\u202e]| @(here|everyone)", text)
