"""Generate a synthetic dataset of overlapping people, in CrowdHuman's format."""

import argparse
from pathlib import Path

from centernet2.data.synthetic.crowds import write_crowds_dataset
from centernet2.errors import ConfigError, exit_on_error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--train", type=int, default=1000, help="images (default: %(default)s)")
    parser.add_argument("--val", type=int, default=300, help="images (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if any(args.output_directory.glob("*")):
        raise ConfigError(f"{args.output_directory} is not empty.")
    if min(args.train, args.val) < 1 or args.seed < 0:
        parser.error("--train and --val must be positive, and --seed non-negative")
    write_crowds_dataset(args.output_directory, args.train, args.val, args.seed)


if __name__ == "__main__":
    with exit_on_error():
        main()
