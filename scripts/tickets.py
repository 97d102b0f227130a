"""The application of docs/move.md: it has a model read made-up tickets of a candle shop.

It knows only OpenAI's SDK and the name `gpt-4o-mini`, and ends with an error if any request fails.
"""

import argparse
import collections
import json
import random
from concurrent.futures import ThreadPoolExecutor

import openai
from openai.types.shared_params import ResponseFormatJSONSchema

INSTRUCTIONS = "Extract the order number, the product and the city as JSON."
PRODUCTS = ["candle", "lantern", "wick", "soap", "lighter", "jar"]
CITIES = ["Recife", "Natal", "Lisbon", "Porto", "Santos", "Manaus", "Salvador", "Braga"]
TICKETS = [
    "Order {old} was fine, but the {product} in order {order} reached {city} broken.",
    "I moved from {other} to {city}. Please send the {product} of order {order} here.",
    "Hello from {city}! Where is my {product}? It is order {order}, and I paid {price} reais.",
    "I waited {price} days for order {order}, a {product} for my shop in {city}.",
]
FIELDS = {"order": {"type": "integer"}, "product": {"type": "string"}, "city": {"type": "string"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
FORMAT: ResponseFormatJSONSchema = {
    "type": "json_schema",
    "json_schema": {"name": "ticket", "strict": True, "schema": dict(SCHEMA)},
}


def ticket(number: int) -> str:
    draw = random.Random(number)
    (old, order), (other, city) = draw.sample(range(100, 1000), 2), draw.sample(CITIES, 2)
    product, price = draw.choice(PRODUCTS), draw.randrange(10, 99)
    return draw.choice(TICKETS).format(
        old=old, order=order, other=other, city=city, product=product, price=price
    )


def read_ticket(client: openai.OpenAI, number: int) -> str:
    """Gives where the request went."""
    reply = client.chat.completions.with_raw_response.create(
        model="gpt-4o-mini",
        messages=[{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": ticket(number)}],
        response_format=FORMAT,
        temperature=0,
        user=f"customer-{number}",
    )
    json.loads(reply.parse().choices[0].message.content or "")
    return reply.headers["x-pavio-destination"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    count = parser.parse_args().count
    client = openai.OpenAI(max_retries=0)
    with ThreadPoolExecutor(8) as pool:
        went = collections.Counter(pool.map(lambda number: read_ticket(client, number), range(count)))
    print(f"{count} tickets read: {went['local']} here, {count - went['local']} upstream")


if __name__ == "__main__":
    main()
