"""Copies the metrics log to TensorBoard, W&B and MLflow. The workers know nothing of it."""
