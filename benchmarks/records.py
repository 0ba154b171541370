"""Short messages from a shop's customers, and the record to extract from each. The messages are made up."""

from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError


class Order(BaseModel, strict=True, extra="forbid"):
    customer_name: str = Field(max_length=40)
    email: str = Field(max_length=40)
    city: str = Field(max_length=30)
    product: str = Field(max_length=40)
    quantity: int = Field(ge=1, le=999)
    unit_price: int = Field(ge=0, le=9999)
    payment: Literal["card", "cash", "transfer"]
    urgent: bool


SCHEMA = Order.model_json_schema()
INSTRUCTION = f"Extract the order as JSON, with the keys {', '.join(Order.model_fields)}."

WARM_UP = "Tom Reed (tom@example.org) of Leeds wants 2 mugs at 6 euros each. He pays cash, and is in no hurry."
MESSAGES = [
    "Hello, this is Maria Santos from Porto. Please send me 3 desk lamps at 45 euros each as soon as you can. I will "
    "pay by card. My email is maria.santos@example.com.",
    "James Okafor called from Manchester to order 12 office chairs, priced at 120 euros apiece. He pays by bank "
    "transfer and can wait. Confirm to j.okafor@example.org.",
    "I need 2 winter tyres by tomorrow, the ones for 89 euros. I can pay cash on delivery here in Graz. Thanks, Lena "
    "Huber (lena.huber@example.net)",
    "Order from Priya Nair, priya@example.com: 40 spiral notebooks at 3 euros, to be shipped to Dublin before term "
    "starts. No rush. Paid by card.",
    "Our cafe in Lyon has run out of paper cups. Send 25 boxes at 18 euros a box today, please! We pay by transfer. "
    "Paul Girard, paul.girard@example.org",
    "My name is Sofia Rossi and I live in Turin. I would like 1 espresso machine for 340 euros, whenever it is back "
    "in stock. Charge my card and write to sofia.rossi@example.com.",
    "Urgent: Daniel Kim needs 6 network cables at 9 euros each for an office in Berlin. He will bring cash. His "
    "address is dkim@example.net.",
    "Could you put aside 4 garden benches at 150 euros for Anna Novak? She will collect them in Prague next month "
    "and pay by transfer. Reach her at anna.novak@example.com.",
    "Omar Haddad (omar.h@example.org) ordered 10 bicycle helmets for his club in Rotterdam. They cost 35 euros each, "
    "went on his card, and must arrive before Saturday's race.",
    "Good morning. We want 8 wool blankets at 60 euros for our guest house in Bergen, at any time this autumn. We "
    "pay by transfer. Regards, Ingrid Dahl, ingrid@example.net",
    "Carlos Vega here, in Seville. My printer broke, so I need 1 laser printer right away. I saw it for 210 euros "
    "and will pay cash. Email: carlos.vega@example.com",
]


def conversation(message: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": message}]


def is_valid(answer: str) -> bool:
    try:
        Order.model_validate_json(answer)
    except ValidationError:
        return False
    return True


def renamed(number: int) -> dict[str, Any]:
    """A schema of the same shape that shares no key with that of another number."""
    properties = {f"{key}_{number}": value for key, value in SCHEMA["properties"].items()}
    return {**SCHEMA, "properties": properties, "required": list(properties)}
