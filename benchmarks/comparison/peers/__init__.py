"""The peer in each comparison. These run with `requirements.txt`, without jaxshield."""
