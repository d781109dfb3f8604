"""As a program with rclpy: does what each line of its input says, and answers with a line of JSON."""

import json
import sys
import time

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rosgraph_msgs.msg import Clock
from std_msgs.msg import String
from std_srvs.srv import Trigger

rclpy.init()
node = rclpy.create_node("operator")
statuses = []
node.create_subscription(DiagnosticArray, "/diagnostics", lambda message: statuses.extend(message.status), 10)
publishers = {
    topic: node.create_publisher(String, topic, 1) for topic in ("/mock_arm/silence", "/vlachunk/instruction")
}
clock = node.create_publisher(Clock, "/clock", 1)
clients = {
    name: node.create_client(Trigger, f"/vlachunk/{name}") for name in ("start", "pause", "go_home", "stop")
}


def call(name):
    assert clients[name].wait_for_service(60)
    rclpy.spin_until_future_complete(
        node, answer := clients[name].call_async(Trigger.Request()), timeout_sec=10
    )
    return [answer.result().success, answer.result().message] if answer.done() else [False, "no answer"]


def publish(topic, text):
    while not publishers[topic].get_subscription_count():
        time.sleep(0.01)
    publishers[topic].publish(String(data=text))


def run_clock(start_s, seconds):
    for step in range(round(100 * seconds)):
        clock.publish(Clock(clock=rclpy.time.Time(seconds=start_s + step / 100).to_msg()))
        time.sleep(0.01)


def status():
    rclpy.spin_once(node, timeout_sec=0)
    statuses.clear()
    while not statuses:
        rclpy.spin_once(node)
    return {"message": statuses[-1].message} | {value.key: value.value for value in statuses[-1].values}


for line in sys.stdin:
    name, *arguments = json.loads(line)
    print(json.dumps(globals()[name](*arguments)), flush=True)
