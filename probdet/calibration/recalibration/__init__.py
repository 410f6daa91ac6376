"""Scores, box distributions and hardness, fitted from any detector's output."""
