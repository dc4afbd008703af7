"""Fits scaling laws to runs at several sizes, and says how far their predictions can be trusted.

A ladder is a set of training runs at several model sizes and lengths, where a length is a number of tokens. A cell of a
ladder holds its runs of one size and one length, which differ in tuned settings such as the learning rate.
"""
