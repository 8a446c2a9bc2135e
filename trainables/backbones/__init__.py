"""Pretrained networks. Only this folder knows which library a backbone comes from."""
