"""Our trainer beside the transformers Trainer on one GPU. From a checkout: python -m benchmarks.gpu"""
