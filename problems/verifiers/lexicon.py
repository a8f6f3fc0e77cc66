"""The words that matter beside a number, as patterns: signs, scales, bounds, doubts and units."""
# ruff: noqa: RUF001

from problems.verifiers.answers import any_of

# Words that change a value or deny it. Only these lists cover all the languages that docs/rewards.md names.
MINUS = any_of("""negative, mii?nus, moins, menos, meno, (?<=is )min, eksi, âm, μείον, минус, 负, 負, マイナス,
    마이너스, माइनस, سالب""")
NOT = any_of("""not, never, cannot, [a-z]+n't, nicht, keine?, pas, no es, no son, não é, non è, niet, nie jest, není,
    inte, ikke, ei ole, bukan, không phải là, δεν είναι, не, 不是, 不等于, ليس""")
NOT_AFTER = any_of("ではな, ではあり, じゃな, [이가] 아[니닙], नहीं, değil.*")
SCALES = {  # Powers of ten
    2: any_of("hundreds?, hundert, 百(?!万)"),
    3: any_of("""thousands?, tausend, mil, mille, mila, duizend, tusen, tuhatta, tysi[ąę]c[ey]?, tisíce?, ribu, nghìn,
        χιλιάδες, тыс[а-я]*, 千(?![克米万]), 천, हज़?ार, ألف, آلاف"""),
    4: any_of("万, 萬, 만"),
    5: any_of("lakhs?, लाख"),
    6: any_of(r"""mill?i[oó]n\w*, mill[oó]n\w*, milh[ãõ]\w+, mil[jy]o\w+, mio, juta, triệu, εκατομμύρι., миллион\w*,
        млн, 百万, 백만, मिलियन, مليون"""),
    7: any_of("crores?, करोड़, 千万"),
    8: any_of("亿, 億, 억"),
    9: any_of(r"billions?, bn, mill?[ijy]ar\w*, миллиард\w*, млрд"),
    12: any_of("trillions?"),
}

# Words that show that a value is not the answer itself
BOUND = any_of("""problem, question, step, than, at least, at most, over, under, above, below, between, except,
    anything but, up to, nearly, almost, half, twice, double, root,
    (?:half|third|quarter|square|cube|root|reciprocal|opposite) of, mindestens,
    höchstens, bis zu, mehr als, weniger als, au moins, plus de, moins de, más de, menos de, al menos, hasta, mais de,
    pelo menos, até, almeno, più di, meno di, более, менее, больше, меньше, 至少, 至多, 最多, 大于, 小于, 超过""")
BOUND_AFTER = any_of("or more, or less, or fewer, or so, at least, at most, oder mehr, ou plus, o más, 以上, 以下")
OPERATION = any_of(r"""squared, cubed, factorial, dozens?, halves, thirds?, fourths, fifths, tenths, below zero,
    and a (?:half|third|quarter), (?:with )?(?:a )?remainder, divided by, multiplied by, point \d+, in \d+\W*$,
    (?:times|plus|minus|over|or|more than|less than) [b-z]""")
WRONG = any_of("""wrong, incorrect[aoe]?, false, a mistake, not right, not correct, not the answer, falsch, faux,
    fausse, errad[ao], неверн[оы]й?, 错误?的?""")
CORRECTION = any_of(r"wait, hmm, actually, on reflection, correction, sorry, oops, I mean, no(?![ \w]), nein, 不对")
CHECK = any_of("(?:double-?)?check(?:ing)?, verify(?:ing)?, confirm")
MATCHES = any_of("matches, agrees, checks out, is consistent")
INSTEAD = any_of("as well as, but really, rather(?! than)")
BECAUSE = any_of("because, since, weil, denn, parce, porque, perché, потому, так как, 因为")
ASIDE = any_of("""as, for, in, after, with, from, of the, at, per, by, on, not, which, when, where, if, since, because,
    nicht, für, en, pour, para, за, в""")

PERCENT = any_of("per ?cent, prozent, pour ?cent, por ?cien?to, por ?cento, per ?cento, процент[а-я]*")
UNITS = {  # The first that matches counts, and a plural's s is implied.
    "km/h": "km/h, kmh, kph, (?:km|kilomet[er]+s?) (?:per|an) hour",
    "mph": "mph, mi/h, miles? (?:per|an) hour",
    "m/s": "m/s, met[er]+s? per second",
    "°C": "° ?C, degrees? C, (?:degrees? )?celsius",
    "°F": "° ?F, degrees? F, (?:degrees? )?fahrenheit",
    "°": "°, deg, degree, grad, grado, degré, градус[а-я]*, 度",
    "$": r"\$, dollar, usd, dólare?, доллар[а-я]*, 美元",
    "€": "€, euro?, евро",
    "£": "£, gbp",
    "¥": "¥, yen, 円",
    "₹": "₹, rupee",
    "¢": "¢, cent, centavo, centime",
    "s": "s, sec, second[eo]?, sekunden?, segundo, секунд.?, 秒",
    "min": "min, minut[eo]n?, минут.?, 分钟",
    "h": "h, hr, hour, stunden?, heure, hora, час[аов]*, 小时, 時間",
    "day": "day, tage?n?, jour, d[ií]a, дн[яей]+, 天",
    "week": "week, wochen?, semaine, semana",
    "month": "month, monate?",
    "year": "yr, year, jahre?, año",
    "mm": r"mm, millimet\w+",
    "cm": r"cm, cent[ií]m[eè]t\w+, см, 厘米",
    "m": "m, met[er]+o?, mètre, метр[аов]*, м, 米",
    "km": r"km, kil[oó]m[eè]t\w+, км, 公里, 千米",
    "in": "inch, inche",
    "ft": "ft, foot, feet",
    "yd": "yd, yard",
    "mi": "mi, mile",
    "mg": "mg, milligram",
    "g": "g, gram(?:me?|o)?, г, 克",
    "kg": r"kg, kilo, kilogram\w*, кг, 公斤, 千克",
    "oz": "oz, ounce",
    "lb": "lb, pound",
    "ml": r"ml, millilit\w+",
    "l": "l, lit[er]+o?",
    "gal": "gal, gallon",
    "rad": "rad, radian",
    "am": "am",
    "pm": "pm",
    "th": "th, st, nd, rd",
    "kr": "kr",
} | {symbol: f"(?-i:{symbol})" for symbol in "CJNVW"}
UNIT_PATTERNS = {symbol: any_of(",".join(f"{name}s?" for name in names.split(","))) for symbol, names in UNITS.items()}
UNIT = f"(?:{'|'.join(UNIT_PATTERNS.values())})"
FUNCTIONS = any_of("sqrt, sinh?, cosh?, tanh?, sec(?= ?[(xθ]), csc, cot, arcsin, arccos, arctan, log, ln, exp, pi")
