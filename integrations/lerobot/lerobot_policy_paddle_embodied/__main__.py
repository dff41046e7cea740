"""Writes the folder that LeRobot takes as --policy.path, from what a running server says of its policy."""

import argparse
import contextlib
from pathlib import Path

from lerobot_policy_paddle_embodied import PaddleEmbodiedConfig
from lerobot_policy_paddle_embodied.connection import Connection, ServerError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lerobot_policy_paddle_embodied", description=__doc__)
    parser.add_argument("--server", default=PaddleEmbodiedConfig.server, metavar="URL", help="[%(default)s]")
    parser.add_argument("--embodiment", metavar="NAME", help="Which robot, if the policy knows several.")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    arguments = parser.parse_args()
    folder = arguments.out.expanduser()
    if folder.is_file() or any(path.name != "config.json" for path in folder.glob("[!.]*")):
        parser.exit(1, f"{folder} holds other files. Choose another --out.\n")
    config = PaddleEmbodiedConfig(server=arguments.server, embodiment=arguments.embodiment)
    try:
        with contextlib.closing(Connection(config.server, config.timeout)) as connection:
            config.take_from(connection.metadata)
    except ServerError as error:
        parser.exit(1, f"{error}\n")
    config.save_pretrained(folder)
    print(f"Inputs: {', '.join(config.input_features)}")
    print(f"Joints: {', '.join(config.action_feature_names or ['not named, so the order of the robot is used'])}")
    fps = config.robot_in(connection.metadata)[1]["fps"]
    rate = f"--fps={round(fps)}" if fps else "and, as --fps, the rate of the policy's training data"
    print(f"Give LeRobot --policy.path={folder} {rate}")


if __name__ == "__main__":
    main()
