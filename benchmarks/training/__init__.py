"""Trains networks with and without batch statistics on Fashion-MNIST."""
