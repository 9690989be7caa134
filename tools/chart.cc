#include "chart.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_format.h"

namespace kvcache::tools {

std::string ToSvg(const LineChart& chart) {
  constexpr double kLeft = 64;
  constexpr double kRight = 610;
  constexpr double kTop = 16;
  constexpr double kBottom = 290;
  constexpr std::array kColours{"#0b62a4", "#b35900"};

  int tenths = 1;
  for (const LineChart::Line& line : chart.lines) {
    for (const double value : line.values)
      tenths = std::max(tenths, static_cast<int>(std::ceil(10 * value)));
  }
  const auto x = [&](size_t place) {
    return kLeft + (kRight - kLeft) * (static_cast<double>(place) + 0.5) /
                       static_cast<double>(chart.places.size());
  };
  const auto y = [&](double value) { return kBottom - (kBottom - kTop) * value * 10 / tenths; };

  std::string svg = R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 630 340" width="630" )"
                    R"(font-family="sans-serif" font-size="12" text-anchor="middle">)"
                    "\n<rect width=\"630\" height=\"340\" fill=\"white\"/>\n";
  const auto text = [&](double at_x, double at_y, const std::string& words,
                        const std::string& more = "") {
    absl::StrAppendFormat(&svg, "<text x=\"%.1f\" y=\"%.1f\"%s>%s</text>\n", at_x, at_y, more,
                          words);
  };
  for (int tenth = 0; tenth <= tenths; ++tenth) {
    absl::StrAppendFormat(&svg, "<path d=\"M%.1f %.1fH%.1f\" stroke=\"#ddd\"/>\n", kLeft,
                          y(tenth / 10.0), kRight);
    text(kLeft - 18, y(tenth / 10.0) + 4, absl::StrFormat("%.1f", tenth / 10.0));
  }
  for (size_t place = 0; place < chart.places.size(); ++place)
    text(x(place), kBottom + 18, chart.places[place]);
  text((kLeft + kRight) / 2, kBottom + 40, chart.x_title);
  text(-(kTop + kBottom) / 2, 18, chart.y_title, " transform=\"rotate(-90)\"");
  for (size_t index = 0; index < chart.lines.size(); ++index) {
    const LineChart::Line& line = chart.lines[index];
    const char* colour = kColours[index % kColours.size()];
    std::string points;
    for (size_t place = 0; place < line.values.size(); ++place) {
      absl::StrAppendFormat(&points, " %.1f,%.1f", x(place), y(line.values[place]));
      absl::StrAppendFormat(&svg, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"3\" fill=\"%s\"/>\n",
                            x(place), y(line.values[place]), colour);
    }
    absl::StrAppendFormat(
        &svg, "<polyline points=\"%s\" fill=\"none\" stroke=\"%s\" stroke-width=\"2\"/>\n", points,
        colour);
    text(kLeft + 12, kTop + 20 + 18 * static_cast<double>(index), line.name,
         absl::StrFormat(R"( fill="%s" text-anchor="start" font-weight="bold")", colour));
  }
  return svg + "</svg>\n";
}

}  // namespace kvcache::tools
