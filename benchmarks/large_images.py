"""Measure the time and peak memory of `Detector` with masks and tiles on a very large image.

    python benchmarks/large_images.py MODEL IMAGE [--side 10000] [--tile-sizes 430 134]

IMAGE is repeated to fill a square JPEG file. The default tile sizes give about 1,000 and 10,000
tiles. Each size runs in a new process.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_mosaic(image_path: str, side: int, path: Path) -> None:
    import cv2
    import numpy as np

    image = cv2.imread(image_path)
    repeats = -(-side // image.shape[0]), -(-side // image.shape[1]), 1
    cv2.imwrite(str(path), np.tile(image, repeats)[:side, :side])


def measure_detector(model: str, path: Path, side: int, tile_size: int) -> None:
    from PIL import Image

    from centernet2 import Detector
    from centernet2.inference.tiling import compute_tiles

    Image.MAX_IMAGE_PIXELS = None
    detector = Detector.load(model, opts=["TEST.TILE.SIZE", tile_size], device="cpu", tile=True)
    tile_count, started = len(compute_tiles((side, side), detector.cfg)), time.process_time()
    instances = detector(path)
    seconds = time.process_time() - started
    mask_pixels = int(instances.pred_masks.sum())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{tile_count:,} tiles: {1000 * seconds / tile_count:.1f} ms of CPU time per tile, "
        f"{len(instances):,} masks of {mask_pixels:,} pixels, "
        f"peak memory {peak / (2**20 if sys.platform == 'darwin' else 2**10):,.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="with masks")
    parser.add_argument("image", help="with objects that the model detects")
    parser.add_argument("--side", type=int, default=10_000)
    parser.add_argument("--tile-sizes", type=int, nargs="+", default=(430, 134))
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        path, tile_size = Path(args.worker[0]), int(args.worker[1])
        if tile_size:
            measure_detector(args.model, path, args.side, tile_size)
        else:
            write_mosaic(args.image, args.side, path)
        return
    # A child's peak memory starts at its parent's, so a worker also writes the mosaic.
    with tempfile.TemporaryDirectory() as directory:
        for tile_size in (0, *args.tile_sizes):
            worker = ["--worker", f"{directory}/mosaic.jpg", str(tile_size)]
            subprocess.run([sys.executable, *sys.argv, *worker], check=True)


if __name__ == "__main__":
    main()
