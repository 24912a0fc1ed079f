// Prints each load above 4 from `publish`. The consumer is named, so it resumes from its last commit after a restart.
#include <iostream>
#include <rgma.hpp>

// Replaces non-printable characters, so that published text cannot inject terminal control sequences.
static std::string sanitize_text(std::string text) {
    for (char &character : text)
        if (character < ' ' || character > '~')
            character = '?';
    return text;
}

int main() try {
    rgma::Grid grid;
    rgma::ConsumerOptions options{};
    options.name = "load-alarm";
    auto consumer = grid.continuous("SELECT host, load1 FROM host_load WHERE load1 > ?", {4.0}, options);
    std::cout << "watching" << std::endl;
    for (;;) {
        for (const rgma::Row &row : consumer.pop())
            std::cout << sanitize_text(row["host"].as_text()) << " is at " << row["load1"].as_double() << std::endl;
        consumer.commit();
    }
} catch (const rgma::Error &error) {
    std::cerr << error.what() << " (" << error.code << ")\n";
    return 1;
}
