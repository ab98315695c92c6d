"""Celery with REDIS_URL as broker and result backend. The argument names the function to run."""
import json
import os
import sys

import redis
from celery import Celery, chord, group

PATIENCE = 20

url = os.environ["REDIS_URL"]
app = Celery("words", broker=url, backend=url)
if "VISIBILITY_TIMEOUT" in os.environ:
    app.conf.broker_transport_options = {"visibility_timeout": int(os.environ["VISIBILITY_TIMEOUT"])}


@app.task(name="shout")
def shout(word):
    return word.upper()


@app.task(name="join")
def join(words):
    return " ".join(words)


@app.task(name="wait_at_gate", acks_late=True)
def wait_at_gate():
    client = redis.from_url(url)
    client.incr("arrivals")
    client.blpop("gate")


def worker():
    # The solo pool has no child process that could outlive a killed worker.
    app.worker_main(["--quiet", "worker", "--pool=solo", "--without-mingle", "--loglevel=INFO"])


def send_all_kinds():
    sentence = [shout.s(word) for word in ("one", "two", "three")]
    return {
        "plain": shout.delay("plain").get(PATIENCE),
        "priority": shout.apply_async(["priority"], priority=9).get(PATIENCE),
        "countdown": shout.apply_async(["countdown"], countdown=0.1).get(PATIENCE),
        "group": group(sentence).delay().get(PATIENCE),
        "chord": chord(sentence, join.s()).delay().get(PATIENCE),
        "pings": [reply for replies in app.control.ping(timeout=PATIENCE, limit=1) for reply in replies.values()],
    }


def send_to_gate():
    return wait_at_gate.delay().id


def send_for_tomorrow():
    return shout.apply_async(["tomorrow"], countdown=86400).id


print(json.dumps(globals()[sys.argv[1]]()))
