"""Write ACT, Diffusion or SmolVLA as a folder that runs on ONNX Runtime, with no torch or LeRobot."""

from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import SOURCE_HELP, accept_lerobot_flags, add_flags, add_out
from vlachunk.errors import InstallError
from vlachunk.progress import stage


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--policy", "--policy.path", required=True, help=f"the policy: {SOURCE_HELP}")
    add_flags(parser, "trust_remote_code")
    add_out(parser)
    accept_lerobot_flags(parser, "policy")


def run(options: Namespace) -> None:
    from importlib.util import find_spec

    from vlachunk.files import require_empty_folder
    from vlachunk.policies.folders import find_policy
    from vlachunk.policies.options import Options

    require_empty_folder(options.out)
    folder = find_policy(options.policy, None, options.trust_remote_code)
    if not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise InstallError(
            "Exporting needs the onnx extra. Install it with `pip install '.[onnx]'` in a clone."
        )
    with stage("Loading LeRobot"):
        from vlachunk.policies.lerobot.export import export_policy

    settings = Options(trust_remote_code=options.trust_remote_code, overrides=options.overrides)
    lines = export_policy(folder, options.out, settings)
    print(f"Wrote the exported policy to {options.out}.", *lines, sep="\n")
