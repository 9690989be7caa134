"""KvcacheConnector: vLLM's scheduling of offloads, on our host pool and stores.

The scheduler has the OffloadIndex, and each worker an OffloadPool. `messages` is what passes
between them.
"""
