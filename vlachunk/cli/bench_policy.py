"""The part of `bench` that times a policy's chunks."""

from argparse import Namespace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from vlachunk.errors import InputError

if TYPE_CHECKING:
    import torch

    from vlachunk.policy.weights import Checkpoint

NEEDS = ("numpy", "safetensors", "tqdm")  # which come with transformers
_SCENES_NEED = ("gymnasium", "mujoco", "pydantic")


def measure(options: Namespace, device: "torch.device", dtype: "torch.dtype") -> dict[str, Any]:
    """Prints its table, and returns its part of bench.json."""
    from vlachunk.evaluation import recorded

    if missing := ", ".join(name for name in _SCENES_NEED if not find_spec(name)):
        if options.policy != recorded.POLICY or options.dataset:
            raise InputError(f"Without {missing}, only the policy {recorded.POLICY} can be timed.")
        print(f"Using recorded frames, as these are not installed: {missing}.\n")
        return _measure_ours(options, recorded.bundled_checkpoint(), device, dtype, is_recorded=True)

    from vlachunk.loading import find_policy, is_token_policy
    from vlachunk.policy.checkpoint import load_checkpoint

    folder = find_policy(options.policy, None, options.trust_remote_code)
    if not is_token_policy(folder):
        return _measure_ours(options, load_checkpoint(folder), device, dtype, is_recorded=False)
    if not options.dataset:
        raise InputError("One of LeRobot's policies is timed on a dataset's frames. Give --dataset.")

    from vlachunk.adapters.lerobot_tokens import LeRobotTokens
    from vlachunk.evaluation.bench_requests import from_dataset
    from vlachunk.evaluation.token_bench import benchmark_tokens, format_token_rows
    from vlachunk.training.dataset import Dataset

    requests = from_dataset(Dataset(options.dataset), options.observations)
    model = LeRobotTokens(folder, str(device), dtype, options.trust_remote_code)
    rows = benchmark_tokens(model, folder, requests, options.seed)
    print(format_token_rows(rows), end="\n\n")
    return {"token_policy": rows}


def _measure_ours(
    options: Namespace,
    checkpoint: "Checkpoint",
    device: "torch.device",
    dtype: "torch.dtype",
    is_recorded: bool,
) -> dict[str, Any]:
    from vlachunk.evaluation.action_bench import benchmark_actions, format_action_rows
    from vlachunk.evaluation.policy_cost import measure_policy_cost
    from vlachunk.evaluation.recorded import recorded_requests
    from vlachunk.policy.model import VlaModel
    from vlachunk.policy.vla import VlaPolicy

    config, dataset = checkpoint.config, None
    model = VlaModel(checkpoint, device, dtype, options.fixed_shapes)
    if is_recorded:
        requests = recorded_requests(options.observations)
    else:
        from vlachunk.evaluation import bench_requests

        if options.dataset:
            from vlachunk.training.dataset import Dataset

            dataset = Dataset(options.dataset, config.architecture.chunk_steps)
            dataset.require_layout(config)
            requests = bench_requests.from_dataset(dataset, options.observations)
        else:
            policy = VlaPolicy(model)
            requests = bench_requests.from_scenes(policy, options.env, options.seed, options.observations)
    unfixed = VlaModel(checkpoint, device, dtype, fixed_shapes=False) if options.fixed_shapes else None
    rows, actions = benchmark_actions(model, requests, options.seed, options.tolerance, unfixed)
    results = {"actions": rows, "policy_cost": measure_policy_cost(model)}
    print(format_action_rows(rows), end="\n\n")
    if dataset:
        error = results["action_error"] = bench_requests.action_error(dataset, config, actions)
        print(
            f"Mean error against the dataset's actions: {error['policy']:.3g}. Standing still has "
            f"{error['standing_still']:.3g}. A policy that does no better is easy to draft for.\n"
        )
    return results
