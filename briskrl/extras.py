"""Optional dependencies, and the commands that install them."""

import importlib.util
import sys

from briskrl.errors import UserError

_REQUIREMENTS = {
    "atari": "ale-py opencv-python-headless",
    "minigrid": "minigrid",
    "mujoco": "'gymnasium[mujoco]'",
    "box2d": "'gymnasium[box2d]'",
    "gym": "gym==0.26.2",
    "envpool": "envpool",
    "video": "imageio-ffmpeg",
    "minatar": "minatar",
    "popgym": "popgym",
    "pettingzoo": "pettingzoo pygame-ce mpe2",
    "openspiel": "open_spiel",
    "datasets": "h5py pyarrow",
    "minari": "'minari[hdf5]'",
    "onnx": "onnx onnxruntime onnxscript",
    "c": "onnx onnxruntime onnxscript 'emx-onnx-cgen>=1.4,<1.5'",
    "tensorboard": "tensorboard",
    "workspace": "wandb-workspaces",
    "cluster": "distributed cryptography",
    "dm_env_rpc": "dm-env-rpc",
    "joblib": "hydra-joblib-launcher",
    "submitit": "hydra-submitit-launcher",
    "optuna": "'optuna>=5'",
}


def require(module: str, extra: str, purpose: str) -> None:
    """Fail with the command that installs an extra, unless its module is there."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None or importlib.util.find_spec(module) is None:
        raise UserError(
            f"{purpose} needs {module}, which is not installed. Run:\n"
            f"  {sys.executable} -m pip install {_REQUIREMENTS[extra]}"
        )
