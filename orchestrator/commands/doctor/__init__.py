"""`sweep doctor` tries the store, the tracker and the cluster as a sweep would use them."""
