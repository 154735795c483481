"""Measure the lag and memory of `predict` on a 30 FPS loopback stream, with a 5 FPS model.

The lag runs from the moment that a frame is due at the server until its row is in the results.
"""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from fake_detector import FakeDetector
from stream_server import FRAME_RATE, decode_index, serve_stream

import centernet2
from centernet2.inference.result_tables import ResultTables

_MODEL_SECONDS = 0.2


def measure_stream(scheme: str, seconds: float) -> None:
    model, indices, samples = FakeDetector(), [], []
    append_record, process = ResultTables.append, psutil.Process()

    def run_model(image: np.ndarray) -> None:
        indices.append(decode_index(image))
        time.sleep(_MODEL_SECONDS)
        if time.monotonic() > start_time + seconds:
            signal.raise_signal(signal.SIGINT)

    def append_and_measure(tables: ResultTables, record: object) -> None:
        append_record(tables, record)
        lag = time.monotonic() - start_time - indices[len(samples)] / FRAME_RATE
        samples.append((lag, process.memory_info().rss / 2**20))

    model.on_call, ResultTables.append = run_model, append_and_measure
    with (
        tempfile.TemporaryDirectory() as directory,
        serve_stream(scheme, height=360, bar_width=40) as (url, start_time),
    ):
        centernet2.predict(model, url, output=directory)
    ResultTables.append = append_record
    lags, memory = np.array(samples).T
    print(
        f"{scheme}: {len(lags)} frames. Lag: first {lags[0]:.2f} s; then median "
        f"{np.median(lags[1:]):.2f} s, maximum {lags[1:].max():.2f} s. Memory after each fifth: "
        f"{', '.join(f'{part[-1]:.0f}' for part in np.array_split(memory, 5))} MiB."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    args = parser.parse_args()
    for scheme in ("http", "rtsp"):
        measure_stream(scheme, args.seconds)
