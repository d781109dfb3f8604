"""A ROS 2 node over `Controller`. rclpy comes from the user's own ROS."""
