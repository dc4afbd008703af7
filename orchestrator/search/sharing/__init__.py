"""Plans how trials that begin alike train their common steps once.

Such trials form a "lineage". One of them runs as a "trunk", and saves a "fork point" wherever another branches off.
A "spare" is a fork point that nobody waits for, but that later trials could start from.
"""
