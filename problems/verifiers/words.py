"""The words that bear on a value, as patterns. Any other word, in any language, only parts one value from the next."""
# ruff: noqa: RUF001

ANSWER = "antwort|antwoord|réponse|respuesta|resposta|risposta|odpowiedź|cevap|jawaban|ответ|答案|答え|정답|उत्तर|الجواب"
IS = "ist|lautet|is|est|es|é|è|是|为|は|은"
OR = "or|oder|ou|o|oppure|lub|veya|atau|или|或者?|还是|または|か|또는|या|أو"
AND = "and|und|et|y|e|и|和|と"
MINUS = "negative|minus|moins|menos|meno|минус|负|負|マイナス"
PERCENT = "per ?cent|prozent|pour ?cent|por ?cien?to|por ?cento|процент[а-я]*"
BECAUSE = "because|since|weil|denn|car|parce|porque|pues|perché|потому|так как|因为"
ASIDE = f"{BECAUSE}|as|for|in|after|with|from|of|at|per|when|where|if|by|on|not|nicht|für|en|pour|para|за|в"
DOUBT = (
    "wait|actually|maybe|perhaps|possibly|could|might|correction|sorry|oops|I mean|no,|nein|vielleicht|non,|peut-être"
)
DOUBT += "|quizás?|tal vez|talvez|forse|нет|может|возможно|不对|也许|可能"
# Before a value, and then after one: the reply does not assert the value itself.
BOUND = (
    "not|never|cannot|[a-z]+n't|than|least|most|over|under|above|below|between|except|but|up to|half|twice|double|root"
)
BOUND += (
    "|nearly|almost|nicht|keine?|mindestens|höchstens|bis zu|mehr|weniger|außer|pas|plus de|moins|jusqu'à|sauf|no|más"
)
BOUND += "|menos|hasta|máximo|mínimo|não|mais|até|non|almeno|più|niet|nie|bukan|не|более|менее|больше|меньше|до|кроме"
BOUND += "|不是|不等于|至少|至多|最多|大于|小于|超过|ليس"
CHANGE = (
    "squared|cubed|factorial|dozens?|halves|thirds?|quarters|(?!mon|leng)[a-z]+ths|below zero|and an? (?:half|third)"
)
CHANGE += (
    "|and a quarter|is not|isn't|ist nicht|n'est pas|no es|以上|以下|ではな|ではあり|じゃな|[이가] 아[니닙]|नहीं|değil"
)
WRONG = "wrong|incorrect[aoe]?|false|a mistake|not (?:right|correct)|falsch|faux|fausse|errad[ao]|неверн[оы]й?|错误?的?"
SCALES = {
    "hundreds?|hundert|百(?!万)": 2,
    "thousands?|tausend|mil|mille|mila|тыс[а-я]*|千(?![克米万])": 3,
    "万|萬|만": 4,
    "lakhs?|लाख": 5,
    "mill?i[oó]n[a-z]*|mill[oó]n(?:es)?|milh[ãõ][a-z]+|mio|миллион[а-я]*|млн|百万": 6,
    "crores?|करोड़|千万": 7,
    "亿|億|억": 8,
    "billions?|bn|mill?iard[a-z]*|миллиард[а-я]*|млрд": 9,
    "trillions?": 12,
}
# Each unit's names, its symbol first. A plural's s is implied.
MONEY = r"\$|dollar|usd|dólare?|доллар.*|美元", "€|euro?|евро", "¢|cent|centavo|centime", "£|gbp", "¥|yen|円", "₹|rupee"
TIMES = (
    *(
        "s|sec|second[eo]?|sekunden?|segundo|секунд.?|秒",
        "min|minut[eo]n?|минут.?|分钟",
        "day|tagen?|jour|d[ií]a|дн..?|天",
    ),
    *(
        "h|hr|hour|stunden?|heure|hora|час.?.?|小时|時間",
        "week|wochen?|semaine|semana",
        "month|monate?",
        "yr|year|jahre?|año",
    ),
)
MEASURES = (
    *(
        "m|met(?:er|re|ro)|mètre|метр.*|м|米",
        "km|kil[oó]m[eè]t.*|км|公里|千米",
        "cm|cent[ií]m[eè]t.*|см|厘米",
        "mm|millimet.*",
    ),
    *(
        "g|gram(?:me?|o)?|г|克",
        "kg|kilo|kilogram.*|кг|公斤|千克",
        "milligram|mg",
        "l|lit(?:er|re|ro)",
        "ml|millilit.*",
        "oz|ounce",
    ),
    *(
        "ft|foot|feet",
        "inch|inche",
        "yd|yard",
        "mi|mile",
        "lb|pound",
        "gal|gallon",
        "rad|radian",
        "am",
        "pm",
        "th|st|nd|rd",
    ),
    *(
        "°|deg|degree|grad|grado|degré|градус.*|度",
        "°c|celsiu",
        "°f|fahrenheit",
        "n|newton",
        "j|joule",
        "w|watt",
        "v|volt",
    ),
)
