"""A policy inside a loop that already has a clock. Here that is asyncio; a ROS 2 timer is used the same way.

python examples/own_loop.py
"""

import asyncio
import time

import vlachunk

FPS, LONGEST_S = 30, 15


async def drive(robot: vlachunk.ConveyorRobot, controller: vlachunk.Controller) -> None:
    started = time.monotonic()
    try:
        for tick in range(1, FPS * LONGEST_S):
            stamp, observation = time.monotonic(), robot.get_observation()
            if command := controller.step(observation, robot.task_description, stamp):
                robot.send_action(command)
            if robot.outcome:
                break
            await asyncio.sleep(started + tick / FPS - time.monotonic())
    finally:
        # The stop is yours to send. It sets any velocity to zero.
        if command := controller.stop():
            robot.send_action(command)


def main() -> None:
    robot = vlachunk.ConveyorRobot(vlachunk.ConveyorRobotConfig(seed=0))
    policy, safety = vlachunk.load_policy("conveyor"), vlachunk.Safety(max_age_s=1)
    with vlachunk.Controller(policy, FPS, safety=safety) as controller, robot:
        asyncio.run(drive(robot, controller))
        report = controller.report
        print(f"{robot.outcome}: {report.ticks - report.starved_ticks} actions in {report.ticks} ticks")


if __name__ == "__main__":
    main()
