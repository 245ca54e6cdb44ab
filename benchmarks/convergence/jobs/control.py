"""Reinforcement learning with stable-baselines3.

The cost is the regret: how far the mean reward of the whole run falls short of the best there is.
"""

import math

import numpy as np
from job import EXACT, Loop, Optimize, job


def _learn(agent, frames: int) -> float:
    from stable_baselines3.common.callbacks import BaseCallback

    rewards = []

    class Record(BaseCallback):
        def _on_step(self) -> bool:
            rewards.append(self.locals["rewards"].mean())
            return True

    # The contender brings its own rate and schedule.
    agent._update_learning_rate = lambda optimizers: None
    try:
        agent.learn(frames, callback=Record())
    except ValueError:  # torch.distributions refuses a policy that has diverged.
        return math.inf
    return -float(np.mean(rewards))


def _ppo(make_environment, steps: int) -> Loop:
    """The library's PPO, with 8 environments, and 40 updates for each 512 frames."""

    def train(optimize: Optimize, steps: int, seed: int) -> float:
        from stable_baselines3 import PPO
        from stable_baselines3.common.env_util import make_vec_env

        environments = make_vec_env(make_environment, 8, seed)
        agent = PPO("MlpPolicy", environments, n_steps=64, n_epochs=5, seed=seed, device="cpu")
        agent.policy.optimizer = optimize(agent.policy)
        return _learn(agent, steps // 40 * 512)

    return Loop(train, steps)


def _cart_pole():
    """The pole costs 1 each time that it falls, and nothing while it stands."""
    import gymnasium

    return gymnasium.make("CartPole-v1", sutton_barto_reward=True)


def _acrobot():
    """Each frame costs more the lower the arm's tip hangs, from 0 to 1."""
    import gymnasium

    class Height(gymnasium.Wrapper):
        def step(self, action):
            seen, _, _, truncated, info = self.env.step(action)
            upper, lower = self.unwrapped.state[:2]
            return (
                seen,
                -(2 + math.cos(upper) + math.cos(upper + lower)) / 4,
                False,
                truncated,
                info,
            )

    return Height(gymnasium.make("Acrobot-v1", max_episode_steps=200))


_RL = {"recipes": EXACT[:1], "rate": 3e-3, "default_rate": 3e-4}


@job("RL", **_RL)
def ppo_cart_pole() -> Loop:
    """PPO balances a pole."""
    return _ppo(_cart_pole, steps=1200)


@job("RL", **_RL, unseen=True)
def ppo_acrobot() -> Loop:
    """PPO swings an arm of two links up."""
    return _ppo(_acrobot, steps=1200)


@job("RL", **_RL, seeds=(0, 1))
def sac_pendulum() -> Loop:
    """SAC swings a pendulum up, with an update for each 4 frames."""

    def train(optimize: Optimize, steps: int, seed: int) -> float:
        from stable_baselines3 import SAC
        from stable_baselines3.common.env_util import make_vec_env

        options = {"batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}, "tau": 0.02}
        environments = make_vec_env("Pendulum-v1", 4, seed)
        agent = SAC("MlpPolicy", environments, seed=seed, device="cpu", **options)
        agent.actor.optimizer, agent.critic.optimizer = map(optimize, (agent.actor, agent.critic))
        return _learn(agent, 100 + 4 * steps)

    return Loop(train, steps=1600)
