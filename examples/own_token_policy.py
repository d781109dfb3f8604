"""Put a token policy of your own on vlachunk's core. docs/tokens.md explains each part.

The model stands in for yours: it has random weights, reads only the joints, and writes a bin for each.
"""

import gymnasium as gym
import numpy as np
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

import vlachunk

BINS, STEPS, JOINTS = 16, 8, 6


class BinWriter:
    budget = STEPS * JOINTS

    def __init__(self, model, observation):
        self.model, self.pose = model, observation["agent_pos"]
        self.prompt = np.digitize(self.pose, np.linspace(-100, 100, BINS - 1)).tolist()
        self.cache = DynamicCache(config=model.config)

    def logits(self, tokens, first):
        ids, held = self.prompt + tokens, self.cache.get_seq_length()
        kept = min(held, len(self.prompt) + first - 1)
        self.cache.crop(kept - held)  # forget the draft tokens that were rejected
        outputs = self.model(torch.tensor([ids[kept:]]), past_key_values=self.cache)
        return outputs.logits[0, len(self.prompt) + first - 1 - kept :]

    def actions(self, tokens, done):
        """The tokens are in time order, so each finished step can go to the robot at once."""
        steps = len(tokens) // JOINTS
        return self.pose + np.linspace(-1, 1, BINS)[tokens[: steps * JOINTS]].reshape(steps, JOINTS)


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=BINS, **sizes)).eval()


def main():
    model = make_model()
    observation, info = gym.make("vlachunk/ConveyorSort-v0").reset(seed=0)

    def start(observation, task, committed):
        return BinWriter(model, observation)

    plain, exact = (
        vlachunk.TokenPolicy(start, decoding).predict(observation, info["task"])
        for decoding in ("plain", "exact")
    )
    print(f"Plain decoding took {plain.passes} passes, and exact {exact.passes}.")
    print("Same actions:", np.array_equal(plain.actions, exact.actions))


if __name__ == "__main__":
    main()
